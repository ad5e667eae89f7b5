"""Metrics of the attractor search: those of the paper, their controls, and checks for missed attractors."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np

from tts_async.pipeline.analysis.group import (
    CORRECT,
    EARLY_STATES,
    INCORRECT,
    NONE,
    PENDING,
    Group,
    is_mostly_incorrect,
)
from tts_async.pipeline.analysis.metrics.metric import (
    GroupData,
    MissingData,
    Tally,
    auxiliary,
    curve,
    make_tally,
    metric,
)
from tts_async.pipeline.analysis.metrics.repetition import find_stalled_answers
from tts_async.pipeline.analysis.search.candidates import compute_max_candidate_size
from tts_async.pipeline.analysis.search.state_graph import Dynamics, is_early_hit


def _select_finished(group: Group, entries: list[int | None]) -> list[int | None]:
    """Return the `entries` (see `Dynamics.entries`) of the finished trajectories of `group`."""
    return [entry for span, entry in zip(group.trajectories, entries, strict=True) if span.finished]


def _count_hits(group: Group, entries: list[int | None]) -> int:
    return sum(map(is_early_hit, _select_finished(group, entries)))


def _count_finished(data: GroupData) -> int:
    return sum(span.finished for span in data.group.trajectories)


@metric("Hit by state 4", "attractors", paired=True)
def hit_by_4(data: GroupData) -> Tally | None:
    """The hit rate: the proportion of trajectories with one of their first four states in an attractor."""
    group, search, seed_count = data.group, data.search, len(data.group.trajectories)
    if not search.dynamics:
        is_missing = group.sequential and group.terminated and search.status in ("unfinished", "not_searched")
        missing = MissingData(seed_count, max_numerator_increase=seed_count)
        return make_tally(0, 0, missing) if is_missing else None
    hit_count, finished_count = _count_hits(group, search.dynamics.entries), _count_finished(data)
    # The early hits of the trajectories that did not finish.
    hits_before_failure = sum(map(is_early_hit, search.dynamics.entries)) - hit_count
    # After an incomplete search, any trajectory without a hit might be in an attractor that was missed.
    max_missing_hits = seed_count - (finished_count if search.complete else hit_count)
    missing = MissingData(
        seed_count - finished_count,
        min_numerator_increase=hits_before_failure,
        max_numerator_increase=max_missing_hits,
    )
    return make_tally(hit_count, finished_count, missing)


@metric("Independent", "attractors")
def hit_by_4_independent(data: GroupData) -> Tally | None:
    """The chance level: the hit rate of independent samples that are given the group's parent links."""
    control = data.search.control
    return control and make_tally(_count_hits(control.group, control.dynamics.entries), _count_finished(data))


@metric("Hit minus independent", "attractors", kind="excess", paired=True)
def hit_by_4_excess(data: GroupData) -> Tally | None:
    """The hit rate minus its chance level. Use it to compare model settings, whose chance levels differ."""
    dynamics, control = data.search.dynamics, data.search.control
    if not (dynamics and control):
        return None
    excess = _count_hits(data.group, dynamics.entries) - _count_hits(control.group, control.dynamics.entries)
    return make_tally(excess, _count_finished(data))


@metric("Shuffled", "attractors")
def hit_by_4_shuffled(data: GroupData) -> Tally | None:
    """The hit rate after shuffling the group's cluster labels."""
    hits = data.search.shuffled_hits
    return None if hits is None else make_tally(hits, _count_finished(data))


@metric("Hidden by the cap", "attractors")
def hidden_by_cap(data: GroupData) -> Tally | None:
    """The proportion of trajectories that stall without a hit, on an answer in at least 60% of clusters.

    An attractor must have fewer than 60% of the clusters, so the search cannot detect such a final answer.
    """
    graph = data.search.graph
    labels = data.search.labels
    dynamics = data.search.dynamics
    if not (graph and dynamics) or labels is None:
        return None
    group, hidden_count = graph.group, 0
    for index, stalled_answer in enumerate(find_stalled_answers(data)):
        if stalled_answer not in (None, NONE) and not is_early_hit(dynamics.entries[index]):
            span = group.trajectories[index]
            first_stalled_state = min(span.states.start + EARLY_STATES, span.states.stop) - 1
            rows = slice(group.state_offsets[first_stalled_state], span.rows.stop)
            answer_clusters = set(labels[rows][group.answers.final[rows] == stalled_answer].tolist()) - {NONE}
            block_clusters = set(labels[graph.blocks[graph.block_indices[index]]].tolist()) - {NONE}
            hidden_count += len(answer_clusters) > compute_max_candidate_size(len(block_clusters))
    return make_tally(hidden_count, _count_finished(data))


@metric("Stalled without a hit", "attractors")
def stalled_without_hit(data: GroupData) -> Tally | None:
    """The proportion of trajectories that keep one final answer from state 4 on, and yet score no hit.

    For example, a chain that never changes has no basin, so the definition of an attractor cannot detect it.
    """
    if not (dynamics := data.search.dynamics):
        return None
    pairs = zip(find_stalled_answers(data), dynamics.entries, strict=True)
    missed = [final != NONE and not is_early_hit(entry) for final, entry in pairs if final is not None]
    return make_tally(sum(missed), len(missed)) if missed else None


def _pair_final_attractors(block_indices: Sequence[int], dynamics: Dynamics) -> list[tuple[int, int]]:
    """Return the indices of the two final attractors, for each pair of trajectories that both end in one.

    Trajectories with different `block_indices` were clustered separately, so they are not paired.
    """
    endings = [
        (block, attractor)
        for block, attractor in zip(block_indices, dynamics.final_attractors, strict=True)
        if attractor is not None
    ]
    return [(a, b) for (block_a, a), (block_b, b) in combinations(endings, 2) if block_a == block_b]


@metric("Different attractors", "endings", paired=True)
def different_attractors(data: GroupData) -> Tally | None:
    """The proportion of pairs of trajectories whose final attractors have no cluster in common."""
    graph, dynamics = data.search.graph, data.search.dynamics
    if not (graph and dynamics and (pairs := _pair_final_attractors(graph.block_indices, dynamics))):
        return None
    disjoint_count = sum(not (dynamics.attractors[a] & dynamics.attractors[b]).any() for a, b in pairs)
    return make_tally(disjoint_count, len(pairs))


@metric("Different correctness", "endings", paired=True)
def different_correctness(data: GroupData) -> Tally | None:
    """The proportion of pairs of trajectories of which exactly one's final attractor has a correct answer."""
    graph, dynamics = data.search.graph, data.search.dynamics
    if not (graph and dynamics and data.group.graded):
        return None
    return _tally_different_correctness(graph.block_indices, dynamics)


@metric("Different correctness by chance", "endings")
def different_correctness_independent(data: GroupData) -> Tally | None:
    """The control of `different_correctness`: the same for independent samples with the group's links."""
    if not ((control := data.search.control) and control.group.graded):
        return None
    return _tally_different_correctness(control.block_indices, control.dynamics)


def _tally_different_correctness(block_indices: Sequence[int], dynamics: Dynamics) -> Tally | None:
    """Tally the pairs of final attractors whose verdicts differ, among those with two known verdicts."""
    pairs = _pair_final_attractors(block_indices, dynamics)
    verdict_pairs = (dynamics.verdicts[list(pair)].tolist() for pair in pairs)
    known_pairs = [verdicts for verdicts in verdict_pairs if NONE not in verdicts]
    return make_tally(sum(a != b for a, b in known_pairs), len(known_pairs)) if pairs else None


@lru_cache(1)
def count_mixed_clusters(data: GroupData) -> int | None:
    """Count the clusters with more than one final answer, or return None while final answers are missing."""
    if not data.search.graph or data.search.labels is None:
        return None
    labels, final = data.search.labels, data.search.graph.group.answers.final
    if (final == PENDING).any() or (final == NONE).all():
        return None
    distinct_pairs = {pair for pair in zip(labels.tolist(), final.tolist(), strict=True) if NONE not in pair}
    final_count_by_cluster = np.bincount([label for label, _ in distinct_pairs])
    return int((final_count_by_cluster > 1).sum())


@metric("Mixed clusters", "cluster_quality")
def mixed_clusters(data: GroupData) -> Tally | None:
    """The proportion of clusters that contain more than one final answer."""
    labels, mixed_count = data.search.labels, count_mixed_clusters(data)
    if labels is None or mixed_count is None or data.settings.group_by == "final_answer":
        return None
    return make_tally(mixed_count, labels.max() + 1)


@curve("Has hit an attractor", "State", cumulative=True)
def hit_by_state(data: GroupData) -> Tally | None:
    """By state: the proportion of finished trajectories that have entered an attractor."""
    graph, dynamics = data.search.graph, data.search.dynamics
    if not (graph and dynamics):
        return None
    entries, state_count = _select_finished(data.group, dynamics.entries), graph.group.max_state_count
    entry_counts = np.bincount([entry for entry in entries if entry is not None], minlength=state_count)
    return Tally(entry_counts.cumsum(), np.full(state_count, len(entries)), start=1)


@curve("Coverage", "States since entering an attractor", cumulative=True)
def coverage_by_entry(data: GroupData) -> Tally | None:
    """Coverage, with each trajectory aligned on its first state in an attractor."""
    graph, dynamics = data.search.graph, data.search.dynamics
    return _tally_aligned_coverage(graph.group, dynamics.entries) if graph and dynamics else None


@curve("Coverage", "States since entering an attractor", cumulative=True)
def coverage_by_entry_independent(data: GroupData) -> Tally | None:
    """The control for `coverage_by_entry`: independent samples, aligned on the same entry states.

    It is needed because the alignment alone makes a curve rise at x = 0 and then flatten.
    """
    dynamics, control = data.search.dynamics, data.search.control
    return _tally_aligned_coverage(control.group, dynamics.entries) if dynamics and control else None


def _tally_aligned_coverage(group: Group, entries: list[int | None]) -> Tally | None:
    """Tally coverage by state, with each trajectory shifted so that its state in `entries` is at x = 0.

    Only finished trajectories with an entry and a known outcome are included. Each counts at every x: as
    unsolved before its first state, and with its final outcome after its last state.
    """
    if not group.graded:
        return None
    x_ranges, solved_at = [], []  # Each trajectory's range of x, and each solved one's first correct x.
    for span, entry in zip(group.trajectories, entries, strict=True):
        if entry is None or not span.finished:
            continue
        verdict = group.answers.verdict[span.rows]
        if (verdict == CORRECT).any():
            first_correct_row = span.rows.start + (verdict == CORRECT).argmax()
            solved_state = group.get_state_offsets(span).searchsorted(first_correct_row, "right") - 1
            solved_at.append(solved_state - entry)
        elif not is_mostly_incorrect(np.array((verdict == INCORRECT).sum()), np.array(len(verdict))):
            continue  # It has too few verdicts to count as unsolved.
        x_ranges.append(range(-entry, max(1, span.state_count - entry)))
    if not x_ranges:
        return None
    start = min(x_range.start for x_range in x_ranges)
    point_count = max(x_range.stop for x_range in x_ranges) - start
    solved_counts = np.bincount(np.array(solved_at, np.intp) - start, minlength=point_count).cumsum()
    return Tally(solved_counts, np.full(point_count, len(x_ranges)), start)


@auxiliary
def hit_by_4_varied(data: GroupData) -> Tally | None:
    """The hit rate with one setting changed. x is an index into the result of `list_variations`."""
    hit_counts = data.search.variation_hits
    known = np.array([count is not None for count in hit_counts])
    if not known.any():
        return None
    return Tally(np.array([count or 0 for count in hit_counts]), known * _count_finished(data))
