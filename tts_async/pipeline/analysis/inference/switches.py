"""The randomised effect of a model switch: a child by another model than its parent's, against the same one.

For models A and B, the effect is the mean of (A to B minus A to A) and (B to A minus B to B). Each difference
is randomised, and their mean does not depend on which model is better or more often drawn. The four rates are
pooled over problems first, because a rate within one short trajectory or one tree is biased.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from tts_async.pipeline.analysis.inference.comparisons import Comparison, Difference
from tts_async.pipeline.analysis.inference.estimates import ExperimentTallies
from tts_async.pipeline.analysis.inference.intervals import Effect
from tts_async.pipeline.analysis.metrics import switches
from tts_async.pipeline.analysis.metrics.metric import Metric

KIND = "switch"
# The coefficients of A to B, B to A, A to A and B to B.
_CONTRAST = np.array([0.5, 0.5, -0.5, -0.5])


def list_switch_effects(tallies: ExperimentTallies, member_count: int) -> Iterator[Comparison]:
    """Yield the effect of a switch on each outcome, in an experiment whose mix has `member_count` models."""
    for metric in (switches.switch_repeat, switches.switch_score_repeat, switches.switch_improvement):
        if difference := _estimate_switch_effect(tallies, metric, member_count):
            yield Comparison(KIND, tallies.row, tallies.row, difference)


def _estimate_switch_effect(
    tallies: ExperimentTallies, metric: Metric, member_count: int
) -> Difference | None:
    """Return the effect on `metric`, or None if no two models have all four kinds of edge."""
    matrix = tallies[metric]
    mask = matrix.has_data & (matrix.denominator.sum(axis=1) > 1)
    if not mask.any():
        return None
    events, edges = matrix.numerator[mask], matrix.denominator[mask]
    # Each problem has equal weight, whatever the size of its trees.
    weights = 1 / tallies[switches.randomized_children].numerator[mask]
    edge_counts = edges.sum(axis=1, keepdims=True)
    base_rate = float((weights * events).sum() / (weights * edges).sum())
    # Subtract the rate of the problem's other edges, since problems differ in which models are the parents.
    excess = (
        (events - edges * events.sum(axis=1, keepdims=True) / edge_counts) * edge_counts / (edge_counts - 1)
    )
    excess, edges = weights * excess, weights * edges
    totals = edges.sum(axis=0)
    coefficients = np.zeros(len(totals))
    for first, second in combinations(range(member_count), 2):
        pairs = (first, second), (second, first), (first, first), (second, second)
        cells = [switches.encode_model_pair(*pair) for pair in pairs]
        if max(cells) < len(totals) and totals[cells].all():
            # With more than two models, each pair is weighted by its precision.
            coefficients[cells] += _CONTRAST / (1 / totals[cells]).sum()
    if not (used := coefficients != 0).any():
        return None
    coefficients = coefficients[used] / coefficients[coefficients > 0].sum()
    excess, edges, totals = excess[:, used], edges[:, used], totals[used]
    rates = excess.sum(axis=0) / totals
    problem_ids, indices = np.unique(tallies.problem_ids[mask], return_inverse=True)
    effect = Effect(
        value=float(rates @ coefficients),
        problem_ids=problem_ids,
        weights=np.bincount(indices, edges / totals @ np.abs(coefficients) / 2).astype(np.float64),
        residuals=np.bincount(indices, (excess - rates * edges) / totals @ coefficients).astype(np.float64),
        resolution=float(np.median(weights) * (np.abs(coefficients) / totals).max()),
    )
    switched, unswitched = (
        float(np.clip(base_rate + rates @ np.maximum(sign * coefficients, 0), 0, 1)) for sign in (1, -1)
    )
    return Difference(metric.name, "attempts", None, switched, unswitched, effect)
