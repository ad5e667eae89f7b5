"""The search for the `pooled` rule, which scores all subsets of the clusters at once.

Every count in the rule can be written as the number of answers whose cluster mask is disjoint from the
subset. Two masks are disjoint exactly if each chunk of their bits is, so one small matrix product per chunk
computes these counts for all subsets (a subset-sum transform).
"""

from bisect import bisect_left
from fractions import Fraction
from functools import cache
from math import ceil, comb
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tts_async.pipeline.analysis.group import NONE, Bools, Ints, Transitions
from tts_async.pipeline.analysis.search.candidates import (
    MIN_ANSWERS,
    SearchLimitError,
    compute_max_candidate_size,
    pack_masks,
    unpack_masks,
)

MAX_CLUSTERS = 25
MAX_ATTRACTORS = 50_000
# Subsets are scored in blocks of 2 ** _BLOCK_BITS, which bounds the memory. Each matrix product handles a
# chunk of _BITS_PER_PRODUCT bits.
_BLOCK_BITS, _BITS_PER_PRODUCT = 20, 3


@cache
def compute_answer_threshold(population_size: int, parent_count: int, eps0: Fraction) -> Fraction:
    """Return the answer-level threshold, or `eps0` if there is none.

    It is the largest escape rate, to 4 decimals, at which a state that is half inside a set is followed by
    another such state with a probability of at least 1 - `eps0`.
    """
    half = (population_size + 1) // 2
    # The probability that at least one of an answer's parents is inside the set.
    parent_inside = 1 - Fraction(
        comb(population_size - half, parent_count), comb(population_size, parent_count)
    )

    def exceeds_eps0(ten_thousandths: int) -> bool:
        """Return whether an escape rate of `ten_thousandths` / 10,000 is too high.

        Too high means that the next state is less than half inside the set with a probability above `eps0`.
        """
        # An answer is inside with probability stay / scale. Sum the binomial terms for fewer than half.
        stay, scale = (parent_inside * Fraction(10_000 - ten_thousandths, 10_000)).as_integer_ratio()
        terms = (
            comb(population_size, n) * stay**n * (scale - stay) ** (population_size - n) for n in range(half)
        )
        return Fraction(sum(terms), scale**population_size) > eps0

    first_exceeding = bisect_left(range(10_001), True, key=exceeds_eps0)
    return Fraction(first_exceeding - 1, 10_000) if first_exceeding else eps0


def search_pooled(
    labels: Ints, transitions: Transitions, eps0: Fraction, allowed_clusters: Ints | None = None
) -> Bools:
    """Return the attractor matrix for the `pooled` rule. See `search_attractors`."""
    total_count = int(labels.max(initial=-1)) + 1
    allowed_clusters = np.arange(total_count) if allowed_clusters is None else allowed_clusters
    cluster_count, max_size = len(allowed_clusters), compute_max_candidate_size(total_count)
    if cluster_count > MAX_CLUSTERS:
        raise SearchLimitError(
            f"The pooled rule supports at most {MAX_CLUSTERS} clusters, not {cluster_count}."
        )
    if max_size < 1 or not transitions.child.size:
        return np.zeros((0, total_count), np.bool_)
    # Renumber the allowed clusters from 0, and map all others to NONE.
    new_labels = np.full(total_count + 1, NONE)
    new_labels[allowed_clusters] = np.arange(cluster_count)
    passing = _find_passing_sets(
        new_labels[labels], cluster_count, min(max_size, cluster_count), transitions, eps0
    )
    minimal = _remove_supersets(passing, cluster_count)
    if minimal.bit_count() > MAX_ATTRACTORS:
        raise SearchLimitError(f"The group has more than {MAX_ATTRACTORS:,} attractors.")
    # The index of each set bit of `minimal` is the cluster mask of one attractor.
    masks = np.flatnonzero(unpack_masks([minimal], minimal.bit_length()))
    attractors = np.zeros((len(masks), total_count), np.bool_)
    attractors[:, allowed_clusters] = masks[:, None] >> np.arange(cluster_count) & 1
    return attractors


def _find_passing_sets(
    labels: Ints, cluster_count: int, max_size: int, transitions: Transitions, eps0: Fraction
) -> int:
    """Return a bitset in which bit A is set if the set with mask A is a candidate that satisfies the rule."""
    terms = _build_score_terms(labels, transitions, eps0)
    low_width = min(cluster_count, _BLOCK_BITS)
    cluster_sizes = np.bincount(labels + 1)[1:]  # Adding 1 makes NONE a valid index.
    passing = 0
    # Each iteration fixes the mask's high bits, and scores all combinations of its lowest `low_width` bits.
    for high_mask, high_bits in enumerate(_build_bit_table(cluster_count - low_width)):
        passes = _score_block(terms, high_mask, low_width) < 0
        passes &= _build_bit_counts(low_width) <= max_size - int(high_bits.sum())
        if passes.any():
            required_count = MIN_ANSWERS - int(high_bits @ cluster_sizes[low_width:])
            passes &= _mark_large_sets(cluster_sizes[:low_width], required_count)
            passing |= pack_masks(passes[None])[0] << (high_mask << low_width)
    return passing


class _ScoreTerms(NamedTuple):
    """A set's score is the sum of the `weights` whose cluster `masks` are disjoint from it."""

    masks: Ints
    weights: NDArray[Any]


def _build_score_terms(labels: Ints, transitions: Transitions, eps0: Fraction) -> _ScoreTerms:
    """Return the terms of a score that is negative exactly if a set's escape rate is below `eps0`."""
    # For each answer that has a parent in a cluster: the mask of its own cluster, and that of its parents'.
    answer_masks = (1 << (labels + 1)) >> 1  # NONE gets no bit.
    parent_masks = np.zeros_like(answer_masks)
    np.bitwise_or.at(parent_masks, transitions.child, answer_masks[transitions.parent])
    answer_masks, parent_masks = answer_masks[parent_masks > 0], parent_masks[parent_masks > 0]
    child_count = len(answer_masks)
    numerator, denominator = _simplify_threshold(eps0, child_count)
    # Let disjoint(m) be the number of answers whose mask m is disjoint from the set. Then
    #   exits = disjoint(answer) - disjoint(answer | parents), and children = disjoint(0) - disjoint(parents).
    # The score, denominator * exits - numerator * children, is negative exactly if exits / children < eps0.
    masks = np.concatenate([answer_masks, answer_masks | parent_masks, parent_masks, [0]])
    weights = np.repeat([denominator, -denominator, numerator], child_count)
    # The smallest float type that represents every score exactly.
    dtype = np.float32 if 2 * denominator * child_count < 2**24 else np.float64
    return _ScoreTerms(masks, np.append(weights, -numerator * child_count).astype(dtype))


def _score_block(terms: _ScoreTerms, high_mask: int, low_width: int) -> NDArray[Any]:
    """Return the scores of all sets whose mask has `high_mask` above its lowest `low_width` bits."""
    is_disjoint = ((terms.masks >> low_width) & high_mask) == 0
    low_masks = terms.masks[is_disjoint] & ((1 << low_width) - 1)
    scores: NDArray[Any] = np.zeros(1 << low_width, terms.weights.dtype)
    np.add.at(scores, low_masks, terms.weights[is_disjoint])
    for offset in range(0, low_width, _BITS_PER_PRODUCT):
        # Each product rotates its bits from the top of the index to the bottom, so after the last one all
        # bits are back in their original positions.
        matrix = _build_disjointness_matrix(min(_BITS_PER_PRODUCT, low_width - offset))
        scores = (scores.reshape(len(matrix), -1).T @ matrix).ravel()
    return scores


def _mark_large_sets(cluster_sizes: Ints, required_count: int) -> Bools:
    """Return, for each mask over `cluster_sizes`, whether its clusters have `required_count` answers."""
    # Sum each half of the mask separately. The sums are capped so that the comparison runs on single bytes.
    half = len(cluster_sizes) // 2
    lower_sums = np.minimum(_build_bit_table(half) @ cluster_sizes[:half], MIN_ANSWERS)
    upper_sums = _build_bit_table(len(cluster_sizes) - half) @ cluster_sizes[half:]
    still_required = np.maximum(required_count - upper_sums, 0)
    return np.asarray(lower_sums.astype(np.int8) >= still_required.astype(np.int8)[:, None]).ravel()


def _remove_supersets(sets: int, cluster_count: int) -> int:
    """Remove from the bitset `sets` every set that has a proper subset in it. Bit A stands for mask A."""
    if not sets:
        return 0
    supersets = 0
    # A bitset of the sets that lack the current cluster. For the last cluster, that is the lower half.
    lacks_cluster = (1 << 2 ** (cluster_count - 1)) - 1
    for cluster in reversed(range(cluster_count)):
        shift = 2**cluster  # Adding the cluster to a set moves the set's bit this far.
        supersets |= ((sets | supersets) & lacks_cluster) << shift
        lacks_cluster ^= lacks_cluster << (shift // 2)  # Halve the runs of ones, for the previous cluster.
    return sets & ~supersets


@cache
def _simplify_threshold(eps0: Fraction, answer_count: int) -> tuple[int, int]:
    """Return the smallest fraction that is at least `eps0` and has a denominator of at most `answer_count`.

    It classifies every possible escape rate as `eps0` does, and its small terms keep the scores exact.
    """
    ceilings = (Fraction(ceil(eps0 * count), count) for count in range(1, answer_count + 1))
    return min(ceilings, default=Fraction(1)).as_integer_ratio()


@cache
def _build_bit_table(width: int) -> Ints:
    """Return the bits of every mask of `width` bits, with one row per mask."""
    return np.arange(1 << width)[:, None] >> np.arange(width) & 1


@cache
def _build_bit_counts(width: int) -> NDArray[np.int8]:
    """Return the number of set bits in every mask of `width` bits, indexed by mask."""
    return np.bitwise_count(np.arange(1 << width)).astype(np.int8)


@cache
def _build_disjointness_matrix(width: int) -> NDArray[np.float32]:
    """Return a matrix over all masks of `width` bits: entry (a, b) is 1 if a & b == 0, and otherwise 0."""
    masks = np.arange(1 << width)
    return np.asarray(masks[:, None] & masks == 0, np.float32)
