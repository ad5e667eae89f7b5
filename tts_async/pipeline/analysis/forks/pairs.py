"""The differences between a fork's arm and another experiment, for the `compare` command."""

from collections.abc import Iterator, Sequence

import polars as pl

from tts_async.config.experiment_names import FORK_PREFIX, format_label
from tts_async.errors import InputError
from tts_async.pipeline.analysis.forks.points import RATES, Arm, read_arms
from tts_async.pipeline.analysis.forks.rates import POINT_COLUMNS, estimate_differences, restrict_to_sample
from tts_async.pipeline.analysis.inference.comparisons import Difference
from tts_async.pipeline.analysis.inference.estimates import Row
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS

type _Label = tuple[str, ...]


def has_fork(pair: tuple[Row, Row]) -> bool:
    return any(FORK_PREFIX in experiment["variant"] for experiment in pair)


def compare_arms(run: Run, pairs: Sequence[tuple[Row, Row]]) -> Iterator[Difference]:
    """Yield the differences in RATES within each of `pairs`, over the fork points that both sides have."""
    if not pairs:
        return
    sample = run.result("sample")
    arms: dict[_Label, Arm] = {
        arm.experiment.label: restrict_to_sample(arm, sample) for arm in read_arms(run) if arm.experiment.fork
    }
    for pair in pairs:
        labels = [tuple(experiment[column] for column in EXPERIMENT_COLUMNS) for experiment in pair]
        arm = arms.get(labels[0]) or arms[labels[1]]
        points, other_points = (_select_points(label, arm, arms) for label in labels)
        other_points = other_points.select(*POINT_COLUMNS, pl.col(*RATES).name.prefix("other_"))
        yield from estimate_differences(points.join(other_points, on=POINT_COLUMNS), "other")


def _select_points(label: _Label, arm: Arm, arms: dict[_Label, Arm]) -> pl.DataFrame:
    """Return the RATES of the experiment `label` from the fork state of `arm`. Raises InputError."""
    fork_state = arm.experiment.source, arm.experiment.fork_step
    if (other := arms.get(label)) and (other.experiment.source, other.experiment.fork_step) == fork_state:
        return other.points
    baselines = {arm.experiment.source: "control", arm.restart and arm.restart.label: "restart"}
    for baseline_label, baseline in baselines.items():
        if label == baseline_label:
            return arm.points.with_columns(pl.col(f"{baseline}_{name}").alias(name) for name in RATES)
    raise InputError(
        f"{format_label(label)} does not start from the fork state of {format_label(arm.experiment.label)}. "
        "Compare an arm with another arm from that state, its source, or the source's independent samples."
    )
