"""Memory along parent links, for trees and for text without final answers.

An answer's similarity to its parent is compared with that of the other seeds' answers at the same step, which
in a tree is the position in the order of generation. Without memory, both have the same expectation given all
earlier answers, however the parent was selected. Each answer is a child once, so a shared ancestor adds no
evidence.
"""

import numpy as np

from tts_async.pipeline.analysis.group import NONE, PENDING, Bools, Floats, Group, Ints
from tts_async.pipeline.analysis.metrics.counting import count_equal_pairs
from tts_async.pipeline.analysis.metrics.metric import GroupData, Tally, make_tally, metric


def tally_tree_memory(group: Group, mask: Bools) -> Tally | None:
    """Tally `memory` over the answers in `mask` of a group of trees, or return None with a single seed."""
    final, step = group.answers.final, group.answers.step.astype(np.intp)
    parent, child = group.transitions.parent, group.transitions.child
    # By edge: the number of other seeds that have an answer at the child's step.
    other_count = np.bincount(step, mask)[step[child]] - 1
    is_compared = mask[parent] & mask[child] & (other_count > 0)
    if not is_compared.any():
        return None
    parent, child, other_count = parent[is_compared], child[is_compared], other_count[is_compared]
    own = (final[parent] == final[child]).astype(np.float64)
    step_match_count = count_equal_pairs((step[mask], final[mask]), queries=(step[child], final[parent]))
    return tally_memory(own, other=(step_match_count - own) / other_count, weights=np.ones(len(own)))


@metric("Text memory", "repetition", kind="excess", paired=True)
def text_memory(data: GroupData) -> Tally | None:
    """`memory` with the cosine similarity of embeddings, where most answers have no final answer."""
    group, answers = data.group, data.group.answers
    is_embedded = data.vectors.size and (answers.vector != PENDING).all()
    lacks_final_answers = 2 * (answers.final > NONE).sum() < group.size
    if not (group.terminated and group.graded and is_embedded and lacks_final_answers):
        return None
    has_vector, step = answers.vector > NONE, answers.step.astype(np.intp)
    state = np.repeat(np.arange(len(group.state_sizes)), group.state_sizes)
    # By answer: the number of vectors that the other seeds have at its step.
    other_size = np.bincount(step, has_vector)[step] - np.bincount(state, has_vector)[state]
    parent, child = group.transitions.parent, group.transitions.child
    is_compared = has_vector[parent] & has_vector[child] & (other_size[child] > 0)
    if not is_compared.any():
        return None
    parent, child = parent[is_compared], child[is_compared]
    vectors = data.vectors[answers.vector] * has_vector[:, None]

    def sum_vectors(partition: Ints) -> Floats:
        """Return, for each child, the sum of the vectors in its part of `partition`."""
        sums = np.zeros((partition.max() + 1, vectors.shape[1]), np.float32)
        np.add.at(sums, partition, vectors)
        return np.asarray(sums[partition[child]], np.float64)

    own = np.einsum("ij,ij->i", vectors[parent], vectors[child])
    other_seeds_sum = sum_vectors(step) - sum_vectors(state)
    other = np.einsum("ij,ij->i", vectors[parent], other_seeds_sum) / other_size[child]
    parent_counts = np.bincount(child)[child]
    # Rounding makes equal vectors have a similarity of exactly 1.
    return tally_memory(own.astype(np.float64).round(5), other=other.round(5), weights=1 / parent_counts)


def tally_memory(own: Floats, *, other: Floats, weights: Floats) -> Tally:
    """Tally Σ(`own` − `other`) over Σ(1 − `other`), where each term is multiplied by one of `weights`.

    They are an answer's similarity to what follows it in its `own` trajectory, and in the `other` seeds.
    """
    return make_tally(float(weights @ (own - other)), float(weights @ (1 - other)))
