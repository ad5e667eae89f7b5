"""The metrics that are computed for each group.

To add a metric, write a function decorated with `@metric` in the matching module: `outcomes` for metrics of
verdicts, `scores`, `stuck` or `repetition` for final answers, or `attractors` for the attractor search. Its
estimate, interval, paired comparisons, breakdowns and column in the report all follow from that declaration.
The function's name is stored in the result tables.
"""

from tts_async.pipeline.analysis.metrics import (
    attractors,
    lineage,
    outcomes,
    repetition,
    scores,
    stopping,
    stuck,
    switches,
)
from tts_async.pipeline.analysis.metrics.metric import Metric

METRICS = {
    member.name: member
    for module in (stuck, lineage, repetition, attractors, outcomes, scores, switches, stopping)
    for member in vars(module).values()
    if isinstance(member, Metric)
}
