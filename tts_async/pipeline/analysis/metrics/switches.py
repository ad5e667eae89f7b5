"""What follows a parent, by the models of the parent and the child, where the child's was drawn at random.

Each tally has one point per ordered pair of models. `inference/switches.py` estimates the effects from them.
"""

from functools import lru_cache

import numpy as np

from tts_async.pipeline.analysis.group import NONE, Bools, Ints
from tts_async.pipeline.analysis.metrics.metric import GroupData, Tally, auxiliary, make_tally
from tts_async.pipeline.analysis.metrics.scores import compute_tolerance


def encode_model_pair[T: (int, Ints)](parent: T, child: T) -> T:
    """Return the index of two members of a mix in a tally. Cantor's pairing needs no bound on either."""
    return (parent + child) * (parent + child + 1) // 2 + child


@lru_cache(1)
def _find_randomized_edges(data: GroupData) -> tuple[Ints, Ints] | None:
    """Return the parent and child rows of the edges with a randomly drawn child, or None if there is none."""
    group, answers = data.group, data.group.answers
    if not (answers.randomized.any() and group.terminated and group.graded):
        return None
    parent, child = group.transitions.parent, group.transitions.child
    mask = answers.randomized[child] & (answers.member[parent] > NONE) & (answers.member[child] > NONE)
    return (parent[mask], child[mask]) if mask.any() else None


def _tally_by_model_pair(data: GroupData, edges: tuple[Ints, Ints], outcome: Bools, mask: Bools) -> Tally:
    """Tally `outcome` over the `edges` in `mask`. The edges to one child have a total weight of at most 1."""
    (parent, child), member = edges, data.group.answers.member
    pairs, weights = encode_model_pair(member[parent], member[child]), mask / np.bincount(child)[child]
    return Tally(np.bincount(pairs, weights * outcome), np.bincount(pairs, weights))


@auxiliary
def randomized_children(data: GroupData) -> Tally | None:
    """The number of answers that have a parent and a randomly drawn model."""
    edges = _find_randomized_edges(data)
    return edges and make_tally(len(np.unique(edges[1])), 1)


@auxiliary
def switch_repeat(data: GroupData) -> Tally | None:
    """How often a child repeats its parent's final answer, on a benchmark without scores."""
    if data.group.is_scored or not (edges := _find_randomized_edges(data)):
        return None
    parent_final, child_final = (data.group.answers.final[rows] for rows in edges)
    return _tally_by_model_pair(data, edges, child_final == parent_final, parent_final > NONE)


def _tally_score_change(data: GroupData, sign: int) -> Tally | None:
    """Tally how often a child's score minus its parent's has `sign`. The parent must have a score.

    A child whose score is unknown is excluded.
    """
    if not (data.group.is_scored and (edges := _find_randomized_edges(data))):
        return None
    parent_score, child_score = (data.group.answers.score[rows] for rows in edges)
    change = child_score - parent_score
    signs = np.sign(change) * (np.abs(change) > compute_tolerance(parent_score, data.group))
    is_known = ~np.isnan(parent_score) & ~data.group.answers.is_score_unknown[edges[1]]
    return _tally_by_model_pair(data, edges, signs == sign, is_known)


@auxiliary
def switch_score_repeat(data: GroupData) -> Tally | None:
    """How often a child repeats its parent's score."""
    return _tally_score_change(data, 0)


@auxiliary
def switch_improvement(data: GroupData) -> Tally | None:
    """How often a child improves on its parent's score."""
    return _tally_score_change(data, 1)
