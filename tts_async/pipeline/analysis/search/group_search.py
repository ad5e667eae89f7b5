"""The attractor search for the groups of one problem, including its controls and stability checks."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from math import ceil
from typing import NamedTuple

import numpy as np

from tts_async.config.analysis import MAX_SEARCHED_TREE_ANSWERS, AnalysisSettings
from tts_async.pipeline.analysis.group import NONE, AnswerArrays, Bools, Group, Ints, Vectors
from tts_async.pipeline.analysis.search import per_cluster, pooled
from tts_async.pipeline.analysis.search.candidates import MIN_ANSWERS, SearchLimitError
from tts_async.pipeline.analysis.search.clustering import cluster_answers, get_existing_labels
from tts_async.pipeline.analysis.search.state_graph import Dynamics, StateGraph, trace_dynamics
from tts_async.utils.hashing import stable_hash

# The sizes of a group in the paper. Only the first POPULATION_STATES states of a population are searched:
# more states would mean more clusters, which would change the hit rate of the same first states.
POPULATION_STATES, PAPER_SEEDS, PAPER_ANSWERS = 5, 3, 180
# A control that lost samples to failed calls is still used if it has this fraction of the required answers.
_MIN_CONTROL_FRACTION = 0.9


class Variation(NamedTuple):
    """A stability check: the search is repeated with `setting` changed to `level`."""

    setting: str
    level: float


def list_variations(settings: AnalysisSettings) -> list[Variation]:
    """Return the stability checks: smaller and larger clusters, a lower and a higher eps0, the next seed."""
    eps0, cluster_size = settings.eps0, settings.answers_per_cluster
    other_sizes = sorted({ceil(cluster_size * 3 / 4), ceil(cluster_size * 3 / 2)} - {cluster_size})
    return [
        *(Variation("answers_per_cluster", size) for size in other_sizes),
        *(Variation("eps0", threshold) for threshold in (eps0 / 2, min(2 * eps0, (1 + eps0) / 2))),
        Variation("seed", settings.seed + 1),
    ]


class ControlResult(NamedTuple):
    """Independent samples arranged in a group's states and parent links, and their search's result."""

    group: Group
    dynamics: Dynamics
    block_indices: Sequence[int]  # The block of each trajectory.


@dataclass
class SearchResult:
    """The result of searching one group. `status` is stored in the `groups` table."""

    status: str
    # The part of the group that was clustered, and the indices of its rows in the whole group.
    graph: StateGraph | None = None
    rows: Ints = field(default_factory=lambda: np.arange(0))
    labels: Ints | None = None
    dynamics: Dynamics | None = None
    # False if only the largest clusters were searched.
    complete: bool = True
    control: ControlResult | None = None
    # The mean number of early hits over the shuffles.
    shuffled_hits: float | None = None
    # The number of early hits for each entry of `list_variations`, or None where it was not computed.
    variation_hits: list[int | None] = field(default_factory=list)


class GroupSearcher:
    """Clusters and searches the groups of one problem, reusing the clustering of a control that they share.

    `in_sweep` says whether the problem is one of the `sweep_problems`.
    """

    def __init__(self, vectors: Vectors, settings: AnalysisSettings, *, in_sweep: bool) -> None:
        self._vectors, self._settings, self._in_sweep = vectors, settings, in_sweep
        self._control_labels: dict[tuple[object, ...], Ints | None] = {}

    def search_group(self, group: Group, control: Group | None) -> SearchResult:
        """Search `group` and its controls for attractors. If it cannot be searched, the status says why.

        `control` has the independent samples for the same problem, if there are any.
        """
        if group.stops_on_agreement:
            return SearchResult("stopping" if group.finished else "unfinished")
        if not group.sequential:
            return SearchResult("independent" if group.finished else "unfinished")
        if not (group.terminated and any(span.finished for span in group.trajectories)):
            return SearchResult("unfinished")
        if group.is_tree and group.max_state_count > MAX_SEARCHED_TREE_ANSWERS:
            return SearchResult("not_searched")
        truncated, rows = group.truncate_trajectories(_count_searchable_states(group))
        result = SearchResult("not_searched", rows=rows)
        with suppress(SearchLimitError):
            self._run_main_search(truncated, result)
        if result.labels is None:
            return SearchResult("not_embedded" if group.finished else "unfinished")
        if group.is_scored and (result.labels == NONE).all():
            return SearchResult("scores_only")
        if result.graph and result.dynamics:
            self._run_controls(result.graph, result.labels, control, result)
        return result

    def _run_main_search(self, group: Group, result: SearchResult) -> None:
        """Cluster and search `group`, and store the outcome in `result`.

        The group is searched as a whole if possible. If it has too many clusters or exceeds the work limit,
        its seeds are split into blocks of about PAPER_ANSWERS answers, which are clustered and searched
        separately. `result.labels` stays None if a vector or final answer is pending.
        """
        settings, attractors = self._settings, None
        has_labels = get_existing_labels(group.answers, settings) is not None
        kmeans_clusters = ceil(group.size / settings.answers_per_cluster)
        max_clusters = pooled.MAX_CLUSTERS if group.population_size > 1 else per_cluster.MAX_CLUSTERS
        block_count = _count_blocks(group)
        may_fit = has_labels or kmeans_clusters <= max_clusters
        graph = result.graph = StateGraph(group, settings, 1 if may_fit else block_count)
        if (labels := self._cluster_blocks(graph, group.answers, settings, group.name)) is None:
            return
        result.labels = labels
        # An attractor needs an answer outside it, and therefore a second cluster.
        if group.size <= MIN_ANSWERS or (not has_labels and kmeans_clusters < 2):
            result.status = "too_small"
            return
        if len(graph.blocks) < block_count:  # The group is still whole, and could be split if necessary.
            try:
                attractors = graph.search_whole_group(labels)
            except SearchLimitError:
                graph = result.graph = StateGraph(group, settings, block_count)
                labels = result.labels = self._cluster_blocks(graph, group.answers, settings, group.name)
                assert labels is not None
        if attractors is None:
            attractors, result.complete = graph.search_blocks(labels)
        result.dynamics, result.status = trace_dynamics(graph, labels, attractors), "searched"

    def _run_controls(
        self, graph: StateGraph, labels: Ints, control: Group | None, result: SearchResult
    ) -> None:
        """Add the controls and stability checks to `result`. One that exceeds the work limit stays None."""
        settings = self._settings
        if settings.shuffles:
            rng = np.random.default_rng(stable_hash("shuffles", settings.seed, *graph.group.name))
            # Dropping only the shuffles that exceed the limit would bias the mean of the others.
            with suppress(SearchLimitError):
                result.shuffled_hits = graph.count_shuffled_hits(labels, settings.shuffles, rng)
        with suppress(SearchLimitError):
            result.control = self._search_control(graph, control) if control else None
        for variation in list_variations(settings):
            result.variation_hits.append(None)
            with suppress(SearchLimitError):
                result.variation_hits[-1] = self._count_variation_hits(graph, labels, variation)

    def _count_variation_hits(self, graph: StateGraph, labels: Ints, variation: Variation) -> int | None:
        """Count the early hits with `variation` applied, or return None if that check is skipped.

        It is skipped if it is disabled for this problem, if its vectors are pending, or if it changes only
        the k-means clustering and the group's labels do not come from k-means.
        """
        group, is_reseeded = graph.group, variation.setting == "seed"
        if not (self._settings.stability_problems if is_reseeded else self._in_sweep):
            return None
        settings = self._settings.model_copy(update={variation.setting: variation.level})
        if variation.setting == "eps0":
            return StateGraph(group, settings, len(graph.blocks)).count_hits(labels)
        if get_existing_labels(group.answers, settings) is not None:
            return None
        answers = (
            replace(group.answers, vector=group.answers.reseeded_vector) if is_reseeded else group.answers
        )
        new_labels = self._cluster_blocks(graph, answers, settings, group.name)
        return None if new_labels is None else graph.count_hits(new_labels)

    def _search_control(self, graph: StateGraph, samples: Group) -> ControlResult | None:
        """Search `graph` with its answers replaced by `samples`, or return None if there are too few.

        No sample is used twice, because that would look like a repeated answer.
        """
        group = graph.group
        if samples.size < group.size * (1 if samples.finished else _MIN_CONTROL_FRACTION):
            return None
        if group.size > samples.size:
            group = _shorten_trajectories(group, samples.size)
            graph = StateGraph(group, self._settings, len(graph.blocks))
        answers = samples.answers[: group.size]
        cache_key = (samples.name, *(rows.stop for rows in graph.blocks))
        if cache_key not in self._control_labels:
            self._control_labels[cache_key] = self._cluster_blocks(
                graph, answers, self._settings, samples.name
            )
        if (labels := self._control_labels[cache_key]) is None:
            return None
        attractors = graph.search_blocks(labels).attractors
        graph = copy(graph)  # The parent links stay, and the verdicts become those of the samples.
        graph.group = replace(group, answers=answers)
        return ControlResult(graph.group, trace_dynamics(graph, labels, attractors), graph.block_indices)

    def _cluster_blocks(
        self,
        graph: StateGraph,
        answers: AnswerArrays,
        settings: AnalysisSettings,
        group_name: tuple[str, ...],
    ) -> Ints | None:
        """Cluster each block of `graph` separately, numbering the clusters consecutively across blocks."""
        block_labels, offset = [], 0
        for rows in graph.blocks:
            if (labels := cluster_answers(answers[rows], self._vectors, settings, group_name)) is None:
                return None
            block_labels.append(np.where(labels == NONE, NONE, labels + offset))
            offset += int(labels.max(initial=NONE)) + 1
        return np.concatenate(block_labels)


def _count_blocks(group: Group) -> int:
    """Return how many blocks of about PAPER_ANSWERS answers the seeds of `group` can be split into."""
    # A block of chains keeps the paper's number of seeds, because transition counts are pooled over them.
    min_block_seeds = 1 if group.population_size > 1 else PAPER_SEEDS
    return max(1, min(ceil(group.size / PAPER_ANSWERS), len(group.trajectories) // min_block_seeds))


def _shorten_trajectories(group: Group, max_size: int) -> Group:
    """Remove the last state of the longest trajectory of `group` until it has at most `max_size` answers."""
    while group.size > max_size:
        state_counts = np.array([span.state_count for span in group.trajectories])
        state_counts[state_counts.argmax()] -= 1
        group, _ = group.truncate_trajectories(state_counts.tolist())
    return group


def _count_searchable_states(group: Group) -> list[int]:
    """Return how many states to search per trajectory. A failed one stops at its first incomplete state."""
    counts = []
    for span in group.trajectories:
        is_complete: Bools = (group.state_sizes[span.states] == group.population_size) | span.finished
        counts.append(int(np.logical_and.accumulate(is_complete).sum()))
    return [min(count, POPULATION_STATES) for count in counts] if group.population_size > 1 else counts
