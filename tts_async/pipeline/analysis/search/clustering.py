"""Cluster labels for a group's answers: from k-means on their vectors, or from existing labels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil, log

import numpy as np
from threadpoolctl import threadpool_limits

from tts_async.config.analysis import AnalysisSettings
from tts_async.pipeline.analysis.group import NONE, PENDING, AnswerArrays, Ints, Vectors
from tts_async.utils.hashing import stable_hash

# Up to this many vectors, one full distance matrix is faster than computing a few rows at a time.
_MAX_FULL_MATRIX_SIZE = 500
_MAX_ITERATIONS = 300
_TOLERANCE = 1e-4  # Relative to the mean variance, as in scikit-learn.


def get_existing_labels(answers: AnswerArrays, settings: AnalysisSettings) -> Ints | None:
    """Return the final answers or imported clusters if they serve as labels, or None if k-means is needed."""
    if settings.group_by == "final_answer":
        return answers.final
    return answers.given_cluster if (answers.given_cluster != NONE).any() else None


def cluster_answers(
    answers: AnswerArrays, vectors: Vectors, settings: AnalysisSettings, group_name: tuple[str, ...]
) -> Ints | None:
    """Return each answer's label, or None if a vector or final answer is still pending.

    Labels are numbered from 0 in order of first appearance. An answer without a cluster gets NONE.
    """
    labels = get_existing_labels(answers, settings)
    if ((answers.vector if labels is None else labels) == PENDING).any():
        return None
    if labels is None:
        labels, has_vector = np.full(len(answers.vector), NONE), answers.vector != NONE
        rng = np.random.default_rng(stable_hash("clusters", settings.seed, *group_name))
        cluster_count = ceil(has_vector.sum() / settings.answers_per_cluster)
        labels[has_vector] = run_kmeans(vectors[answers.vector[has_vector]], cluster_count, rng)
    new_labels = {NONE: NONE}
    return np.array([new_labels.setdefault(label, len(new_labels) - 1) for label in labels.tolist()], np.intp)


def run_kmeans(vectors: Vectors, cluster_count: int, rng: np.random.Generator) -> Ints:
    """Return a label per vector. Equal vectors get the same label, and some clusters may be empty.

    If there are at most `cluster_count` distinct vectors, each is its own cluster. Labels need not be
    consecutive.
    """
    first_occurrence = _find_first_occurrences(vectors)
    distinct_rows = np.flatnonzero(first_occurrence == np.arange(len(first_occurrence)))
    if len(distinct_rows) <= cluster_count:
        return first_occurrence
    from scipy.cluster.vq import kmeans2  # A lazy import: a run without vectors never needs it.

    # Without centring, rounding errors would hide the distances between similar vectors.
    centred = vectors - vectors.mean(axis=0)
    # The centres are chosen among the distinct vectors, each weighted by its number of copies.
    counts = np.bincount(distinct_rows.searchsorted(first_occurrence))
    points = centred if len(distinct_rows) == len(vectors) else centred[distinct_rows]
    centres = points[_choose_initial_centres(points, counts, cluster_count, int(rng.integers(2**32)))]

    # Convergence is tested on the centres, because rounding keeps flipping the labels of near-duplicates.
    tolerance = _TOLERANCE * np.vdot(centred, centred) / centred.size
    # On groups this small, scikit-learn's KMeans spends most of its time validating the input.
    for _ in range(_MAX_ITERATIONS):
        new_centres, labels = kmeans2(centred, centres, 1, minit="matrix", check_finite=False)
        shift, centres = new_centres - centres, new_centres
        if np.vdot(shift, shift) <= tolerance:
            break
    return np.asarray(labels, np.intp)[first_occurrence]


@contextmanager
def configure_clustering(vectors: Vectors) -> Iterator[None]:
    """Limit numerical libraries to one thread and silence the warning about empty clusters.

    Enter it once per batch, because entering it takes longer than clustering one group.
    """
    if vectors.size:
        import scipy.cluster.vq  # noqa: F401  A library must be loaded before its threads can be limited.
    # Batches already run on all cores, and a different summation order could change a label.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        yield


def _find_first_occurrences(vectors: Vectors) -> Ints:
    """Return, for each vector, the index of the first vector that equals it."""
    # A fast path: if all checksums differ, so do all vectors.
    checksums = vectors.view(np.uint32).sum(axis=1, dtype=np.uint32)
    if len(set(checksums.tolist())) == len(vectors):
        return np.arange(len(vectors))
    first_indices: dict[bytes, int] = {}
    return np.array(
        [first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(vectors)], np.intp
    )


def _choose_initial_centres(points: Vectors, weights: Ints, cluster_count: int, seed: int) -> list[int]:
    """Return indices into `points`, chosen by greedy k-means++ as in scikit-learn.

    For each centre, a few candidates are sampled in proportion to their weight times their squared distance
    to the nearest centre so far. The candidate that minimises the sum of those products is kept.
    """
    trial_count = 2 + int(log(cluster_count))
    draws = np.random.RandomState(seed).random_sample(cluster_count * trial_count)
    squared_norms = np.einsum("ij,ij->i", points, points)

    def compute_squared_distances(rows: Ints | slice) -> Vectors:
        squared: Vectors = points[rows] @ points.T
        squared *= -2
        squared += squared_norms
        squared += squared_norms[rows, None]
        return np.maximum(squared, 0, out=squared)

    full_matrix = compute_squared_distances(slice(None)) if len(points) <= _MAX_FULL_MATRIX_SIZE else None
    nearest_distances, point_weights = np.full(len(points), np.inf, np.float32), weights.astype(np.float32)
    sampling_weights, centres = point_weights, []
    # The first centre has one candidate, and each later one has `trial_count`.
    later_draws = draws[1 : 1 + (cluster_count - 1) * trial_count].reshape(-1, trial_count)
    for trial_draws in (draws[:1], *later_draws):
        cumulative = sampling_weights.cumsum(dtype=np.float64)
        candidates = cumulative[:-1].searchsorted(trial_draws * cumulative[-1])
        distances = compute_squared_distances(candidates) if full_matrix is None else full_matrix[candidates]
        distances = np.minimum(distances, nearest_distances)
        best = (distances @ point_weights).argmin()
        nearest_distances = distances[best]
        sampling_weights = nearest_distances * point_weights
        centres.append(candidates[best])
    return centres
