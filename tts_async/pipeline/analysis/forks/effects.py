"""The results of a run's arms: their rates, their differences from their controls, and their ranking."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tts_async.pipeline.analysis.forks.points import Arm
from tts_async.pipeline.analysis.forks.ranking import rank_arms
from tts_async.pipeline.analysis.forks.rates import (
    GUESSING,
    estimate_differences,
    estimate_rates,
    get_label_row,
    restrict_to_sample,
)
from tts_async.pipeline.analysis.inference.comparisons import Comparison
from tts_async.pipeline.analysis.inference.estimates import Row
from tts_async.pipeline.analysis.inference.sample import compute_guess_coverage


@dataclass(frozen=True)
class ForkEffects:
    """The arms' `comparisons` for the claims, their rows of `metrics`, and the rows of the `forks` table."""

    comparisons: list[Comparison]
    metric_rows: list[Row]
    fork_rows: list[Row]


def estimate_fork_effects(arms: Sequence[Arm], sample: pl.DataFrame) -> ForkEffects:
    """Return the estimates of `arms` over the completed prefix of `sample`, from `build_sample_table`.

    Arms with the same method, variant and model setting are pooled over their benchmarks.
    """
    effects = ForkEffects([], [], [])
    by_configuration: dict[tuple[str, ...], list[Arm]] = defaultdict(list)
    for arm in arms:
        arm = _add_guessing(restrict_to_sample(arm, sample), sample)
        by_configuration[arm.experiment.label[1:]].append(arm)
        effects.metric_rows.extend(get_label_row(arm.experiment) | row for row in estimate_rates(arm.points))
    rivals: dict[tuple[object, ...], list[Arm]] = defaultdict(list)
    for parts in by_configuration.values():
        arm = replace(parts[0], points=pl.concat(part.points for part in parts))
        this = get_label_row(arm.experiment) | ({"benchmark": None} if len(parts) > 1 else {})
        effects.fork_rows.extend(this | row | {"kind": "rate"} for row in estimate_rates(arm.points))
        effects.comparisons.extend(_compare_with_controls(arm, this))
        if arm.control and arm.control is not arm.experiment:
            rivals[arm.experiment.origin, arm.experiment.states, arm.control.label[1:]].append(arm)
    for group in rivals.values():
        if control := group[0].control:
            effects.comparisons.extend(rank_arms(group, control))
    effects.fork_rows.extend(
        item.this | item.difference.to_row() | {"kind": item.kind, "other_model": item.other["model"]}
        for item in effects.comparisons
    )
    return effects


def _add_guessing(arm: Arm, sample: pl.DataFrame) -> Arm:
    """Return `arm` with the recovery that its points would have if each changed answer were a guess."""
    problems = sample.filter(benchmark=arm.experiment.benchmark)
    coverage = np.minimum(compute_guess_coverage(problems, np.ones(problems.height)), 0.5)
    # A guess that changes the final answer excludes one incorrect option.
    chances = problems.select("problem", chance=pl.Series(coverage / (1 - coverage)).fill_nan(None))
    # Without a final answer at the fork state, any answer is a change.
    change_rate = pl.when("has_final").then("escape_rate").otherwise(1.0)
    recovery = pl.when("is_scored").then(0.0).otherwise(change_rate * pl.col("chance"))
    points = arm.points.join(chances, on="problem", maintain_order="left")
    return replace(arm, points=points.with_columns(guessing_recovery_rate=recovery))


def _compare_with_controls(arm: Arm, this: Row) -> Iterator[Comparison]:
    """Yield each rate of `arm`, whose label is `this`, minus that of each control."""
    others = {"restart": this | {"model": "restart"}, GUESSING: this | {"model": GUESSING}}
    if arm.control and arm.control is not arm.experiment:
        others = {"control": get_label_row(arm.control)} | others
    for baseline, other in others.items():
        for difference in estimate_differences(arm.points, baseline):
            yield Comparison(f"fork_vs_{baseline}", this, other, difference)
