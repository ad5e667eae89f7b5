"""The coverage and accuracy of any mix of independent samples, estimated from the stored ones."""

from collections.abc import Mapping
from math import comb
from typing import NamedTuple

import numpy as np
import polars as pl

from tts_async.errors import InputError
from tts_async.pipeline.analysis.accounting import PICODOLLARS_PER_USD, build_cost_columns, sum_if_known
from tts_async.pipeline.analysis.group import Ints
from tts_async.pipeline.analysis.inference.estimates import Row
from tts_async.pipeline.analysis.inference.intervals import Effect
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS
from tts_async.utils.hashing import stable_hash

_DRAW_COUNT = 200  # Random subsets per problem for the majority vote.
_PROBLEM_COLUMNS = ["benchmark", "problem"]


class _ProblemResult(NamedTuple):
    coverage: float
    accuracy: float  # That of a majority vote.
    usd: float | None


def evaluate_mix(run: Run, sample_counts: Mapping[str, int]) -> pl.DataFrame:
    """Return the `coverage` and majority-vote `accuracy` of `sample_counts` samples of each model.

    There is one row per benchmark and metric, with a 95% interval and the mean `usd` per problem. The samples
    are those of the built-in `parallel` and `direct` methods with the default prompts, including the model's
    draws in a mix. Raises InputError if a problem in the completed prefix has too few.
    """
    if not sample_counts or not all(type(count) is int and count > 0 for count in sample_counts.values()):
        raise InputError('evaluate_mix: give each model a positive sample count, as in {"a": 6, "b": 2}.')
    samples = _read_samples(run)
    if samples.is_empty():
        raise InputError(f'{run.directory} has no graded independent samples. Add method = "parallel".')
    samples_by_problem = samples.partition_by(_PROBLEM_COLUMNS, as_dict=True)
    all_problems = run.result("sample").filter("in_prefix").join(samples, on="benchmark", how="semi")
    rows: list[Row] = []
    for (benchmark,), problems in all_problems.group_by("benchmark", maintain_order=True):
        results = [
            _evaluate_problem(name, samples_by_problem.get((benchmark, name), samples.clear()), sample_counts)
            for name in problems["problem"]
        ]
        table = pl.DataFrame(results, dict.fromkeys(_ProblemResult._fields, pl.Float64), orient="row")
        usd = table.select(sum_if_known("usd") / pl.len()).item()
        cluster_ids = problems["cluster"].to_numpy()
        for metric in ("coverage", "accuracy"):
            effect = Effect.from_ratio(cluster_ids, table[metric].to_numpy(), np.ones(problems.height))
            low, high = effect.compute_proportion_interval()
            estimate = {"value": effect.value, "low": low, "high": high, "problems": len(effect.problem_ids)}
            rows.append({"benchmark": benchmark, "metric": metric, **estimate, "usd": usd})
    return pl.DataFrame(rows)


def _read_samples(run: Run) -> pl.DataFrame:
    """Return the graded answers of `parallel` and `direct` with the default prompts, with their costs."""
    job = run.manifest.job
    labels = [
        item.label
        for item in job.experiments
        if item.independent and item.method in ("parallel", "direct") and not item.prompts
    ]
    experiments = pl.DataFrame(labels, dict.fromkeys(EXPERIMENT_COLUMNS, pl.String), orient="row")
    costs = run.calls().select(*build_cost_columns(job), call_key="key")
    return (
        run.answers()
        .join(experiments.lazy(), on=EXPERIMENT_COLUMNS, how="semi")
        .filter(pl.col("correct").is_not_null())
        .select(*_PROBLEM_COLUMNS, "key", "call_key", "drawn", "canonical", "correct")
        .join(costs, on="call_key", how="left")
        .collect(engine="streaming")
        .sort("key")
    )


def _evaluate_problem(
    problem: str, samples: pl.DataFrame, sample_counts: Mapping[str, int]
) -> _ProblemResult:
    """Return the result of drawing `sample_counts` of each model from the `samples` of `problem`."""
    rng = np.random.default_rng(stable_hash("mix", problem))
    correct, costs = samples["correct"].to_numpy(), samples["usd"].cast(pl.Float64).to_numpy()
    all_incorrect_probability, usd, subsets = 1.0, 0.0, []
    for model, count in sorted(sample_counts.items()):
        if len(indices := np.flatnonzero(samples["drawn"] == model)) < count:
            raise InputError(
                f"evaluate_mix: problem {problem!r} has {len(indices)} graded independent samples of "
                f"{model!r}, and the mix needs {count}. Lower the count, or raise population."
            )
        incorrect_count = len(indices) - int(correct[indices].sum())
        all_incorrect_probability *= comb(incorrect_count, count) / comb(len(indices), count)
        usd += count * float(costs[indices].mean()) / PICODOLLARS_PER_USD
        subsets.append(rng.permuted(np.tile(indices, (_DRAW_COUNT, 1)), axis=1)[:, :count])
    return _ProblemResult(
        coverage=1 - all_incorrect_probability,
        accuracy=_compute_vote_accuracy(samples, np.hstack(subsets)),
        usd=None if np.isnan(usd) else usd,
    )


def _compute_vote_accuracy(samples: pl.DataFrame, subsets: Ints) -> float:
    """Return the mean accuracy of a majority vote over each row of `subsets`, which index `samples`."""
    # Id 0 is a reply without a final answer, which casts no vote.
    answer_ids = samples["canonical"].rank("dense").fill_null(0).to_numpy()[subsets]
    votes_by_id = np.zeros((len(subsets), answer_ids.max() + 1))
    np.add.at(votes_by_id, (np.arange(len(subsets))[:, None], answer_ids), answer_ids > 0)
    votes = np.take_along_axis(votes_by_id, answer_ids, axis=1)
    is_winner = votes == votes.max(axis=1, keepdims=True)  # A tie is broken uniformly.
    is_correct = samples["correct"].to_numpy()[subsets]
    return float(((is_correct & is_winner).sum(axis=1) / is_winner.sum(axis=1)).mean())
