"""The public `find_attractors` function, and the array-based search that it shares with the analysis.

The array-based functions represent attractors as a boolean matrix with one row per attractor and one column
per cluster.
"""

import operator
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import get_args

import numpy as np

from tts_async.pipeline.analysis.group import NONE, Bools, Floats, Ints, Transitions
from tts_async.pipeline.analysis.search.candidates import Rule, to_exact_fraction
from tts_async.pipeline.analysis.search.per_cluster import search_per_cluster
from tts_async.pipeline.analysis.search.pooled import compute_answer_threshold, search_pooled


@dataclass(frozen=True, slots=True)
class Attractor:
    """A minimal set of clusters that satisfies an attractor rule."""

    clusters: frozenset[Hashable]
    # The indices of its answers, in ascending order.
    answers: tuple[int, ...]
    # Of the answers with a parent in the attractor, the fraction outside it.
    escape: float


def find_attractors(
    clusters: Iterable[Hashable | None],
    parents: Iterable[Iterable[int]],
    rule: Rule = "per_cluster",
    eps0: float = 0.1,
    eps1: float = 0.1,
) -> list[Attractor]:
    """Return all attractors of one group of answers, sorted by their answer indices. The search is exact.

    Args:
        clusters: Each answer's cluster label, or None for an answer that is in no cluster.
        parents: For each answer, the indices of its parents.
        rule: "per_cluster" for chains, or "pooled" for populations.
        eps0: The retention threshold. With "pooled", the answer-level threshold (0.2985 for N=12, K=3).
        eps1: The basin threshold. It is not used with "pooled".

    Raises:
        SearchLimitError: The group exceeds the search's work limit. This is a `RuntimeError`.
        ValueError: An argument is invalid.
    """
    if rule not in get_args(Rule):
        raise ValueError(f'rule must be "per_cluster" or "pooled", not {rule!r}.')
    thresholds = _parse_threshold("eps0", eps0), _parse_threshold("eps1", eps1)
    cluster_names, labels = _encode_labels(clusters)
    transitions = _build_transitions(parents, len(labels))
    matrix = search_attractors(labels, transitions, rule, *thresholds)
    attractors = [
        Attractor(
            frozenset(cluster_names[cluster] for cluster in np.flatnonzero(cluster_mask)),
            tuple(np.flatnonzero(answer_mask).tolist()),
            float(escape_rate),
        )
        for cluster_mask, answer_mask, escape_rate in zip(
            matrix,
            compute_membership(matrix, labels),
            compute_escape_rates(matrix, labels, transitions),
            strict=True,
        )
    ]
    return sorted(attractors, key=lambda attractor: attractor.answers)


def select_rule(population_size: int, parent_count: int, eps0: float) -> tuple[Rule, Fraction]:
    """Return the rule for states of `population_size` answers, and its retention threshold."""
    if population_size > 1:
        return "pooled", compute_answer_threshold(population_size, parent_count, to_exact_fraction(eps0))
    return "per_cluster", to_exact_fraction(eps0)


def search_attractors(
    labels: Ints,
    transitions: Transitions,
    rule: Rule,
    eps0: Fraction,
    eps1: Fraction,
    allowed_clusters: Ints | None = None,
) -> Bools:
    """Return the attractor matrix, limited to attractors within `allowed_clusters` if that is given.

    `labels` must be NONE or consecutive integers from 0.
    """
    if rule == "pooled":
        return search_pooled(labels, transitions, eps0, allowed_clusters)
    return search_per_cluster(labels, transitions, eps0, eps1, allowed_clusters)


def compute_membership(attractors: Bools, labels: Ints) -> Bools:
    """Return whether each attractor (row) contains each answer (column)."""
    return (
        attractors[:, labels] & (labels != NONE) if len(attractors) else np.zeros((0, len(labels)), np.bool_)
    )


def compute_escape_rates(attractors: Bools, labels: Ints, transitions: Transitions) -> Floats:
    """Return, for each attractor, the fraction of the answers with a parent in it that lie outside it."""
    membership = compute_membership(attractors, labels)
    children, first_edges = np.unique(transitions.child, return_index=True)
    has_parent_inside = np.logical_or.reduceat(membership[:, transitions.parent], first_edges, axis=1)
    exit_counts = (has_parent_inside & ~membership[:, children]).sum(axis=1)
    rates: Floats = exit_counts / np.maximum(has_parent_inside.sum(axis=1), 1)
    return rates


def _parse_threshold(name: str, value: float) -> Fraction:
    with suppress(ValueError):
        if 0 < (fraction := to_exact_fraction(value)) < 1:
            return fraction
    raise ValueError(f"{name} must be a number between 0 and 1, not {value!r}.")


def _encode_labels(clusters: Iterable[Hashable | None]) -> tuple[list[Hashable], Ints]:
    """Return the distinct labels in `clusters`, and each answer's index into them or NONE."""
    indices: dict[Hashable, int] = {}
    try:
        labels = [NONE if name is None else indices.setdefault(name, len(indices)) for name in clusters]
    except TypeError as error:
        raise ValueError(f"clusters must contain one hashable label or None per answer: {error}.") from None
    if any(name != name for name in indices):
        raise ValueError("clusters contains NaN. Use None for an answer that is in no cluster.")
    return list(indices), np.array(labels, np.intp)


def _build_transitions(parents: Iterable[Iterable[int]], answer_count: int) -> Transitions:
    try:
        parent_lists = [sorted(set(map(operator.index, indices))) for indices in parents]
    except TypeError:
        raise ValueError(
            "parents must contain one list of answer indices per answer. Use [] for an answer with no parent."
        ) from None
    if len(parent_lists) != answer_count:
        raise ValueError(
            f"clusters has {answer_count} labels but parents has {len(parent_lists)} lists. "
            "Both need one entry per answer."
        )
    edges = [(parent, child) for child, indices in enumerate(parent_lists) for parent in indices]
    for parent, child in edges:
        if not 0 <= parent < answer_count or parent == child:
            raise ValueError(
                f"parents[{child}] contains {parent}. "
                f"Use the index of another answer, from 0 to {answer_count - 1}."
            )
    return Transitions(*np.array(edges, np.intp).reshape(-1, 2).T)
