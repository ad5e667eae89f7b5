"""Inference for a run with one problem: blocks of seeds replace problems as the sampling units."""

from dataclasses import replace

import numpy as np
import polars as pl

from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.analysis.metrics import outcomes
from tts_async.pipeline.analysis.metrics.metric import GroupData, Metric, Tally
from tts_async.pipeline.analysis.search.group_search import SearchResult
from tts_async.store.schemas import GROUP_COLUMNS

# Each block costs one more pass over the answers, and further blocks would barely narrow an interval.
_MAX_BLOCKS = 40
# Their tallies are indexed by seed, and no interval is computed from them.
_PER_SEED_METRICS = (outcomes.attempts_needed, outcomes.attempts_allowed)


def count_seed_blocks(plan: pl.DataFrame) -> int:
    """Return the number of seed blocks for `plan`, or 0 if it has several problems or too few seeds."""
    if plan.select("benchmark", "problem").n_unique() != 1:
        return 0
    seed_count = min(plan.group_by(GROUP_COLUMNS).len()["len"])
    return min(seed_count, _MAX_BLOCKS) if seed_count >= MIN_PROBLEMS else 0


def split_tallies(data: GroupData, tallies: dict[Metric, Tally], block_count: int) -> list[dict[str, Tally]]:
    """Return the `tallies` of the group in `data` for each of `block_count` blocks of seeds, by metric name.

    An excess compares seeds with each other, so it is split by a jackknife. Any other metric is computed on
    each block. Attractors are found from all seeds together, so their metrics stay whole, in the first block.
    """
    blocks: list[dict[Metric, Tally | None]] = [{} for _ in range(block_count)]
    for index, block in enumerate(blocks):
        for is_excess in (False, True):
            subset = _select_seeds(data, index, block_count, is_complement=is_excess)
            for metric in tallies:
                if (metric.kind == "excess") == is_excess and metric not in _PER_SEED_METRICS:
                    block[metric] = metric.compute_tally(subset)
    results: list[dict[str, Tally]] = [{} for _ in blocks]
    for metric, whole in tallies.items():
        parts = [block.get(metric) for block in blocks]
        if metric.kind == "excess":
            parts = [*_compute_pseudo_values(whole, parts)]
        for result, part in zip(results, parts if any(parts) else [whole], strict=False):
            if part:
                result[metric.name] = part
    return results


def _select_seeds(data: GroupData, block_index: int, block_count: int, *, is_complement: bool) -> GroupData:
    """Return `data` with only the seeds of one block, or with only the others, and without its search."""
    group, control = (
        item
        and item.select_trajectories(
            (np.arange(len(item.trajectories)) % block_count == block_index) != is_complement
        )
        for item in (data.group, data.control)
    )
    assert group
    return replace(data, group=group, control=control, search=SearchResult("independent"))


def _compute_pseudo_values(whole: Tally, complements: list[Tally | None]) -> list[Tally]:
    """Return tallies that add up to `whole` and vary like its jackknife pseudo-values, or [] if undefined.

    `complements` has, for each block, the tally of all the other blocks.
    """
    ratios = np.array(
        [item.numerator / item.denominator for item in complements if item and item.denominator.all()]
    )
    if (count := len(complements)) != len(ratios):
        return []
    denominator = whole.denominator / count
    absent, least, most = (value / count for value in whole.missing)
    return [
        Tally(
            whole.numerator / count + deviation * denominator, denominator, whole.start, (absent, least, most)
        )
        for deviation in (count - 1) * (ratios.mean(axis=0) - ratios)
    ]
