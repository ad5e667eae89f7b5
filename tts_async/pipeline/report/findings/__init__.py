"""The report's findings: its main results as sentences, each with its evidence.

A finding may assert a difference only on the basis of a row of the `claims` table. The rest is descriptive.
To add one, write a function that returns a `Finding`, or None if it does not apply, and list it below.
"""

from tts_async.pipeline.report.findings import (
    answers,
    attractors,
    forks,
    mixing,
    scaling,
    scores,
    stuck,
    switches,
)
from tts_async.pipeline.report.findings.finding import Finding
from tts_async.pipeline.report.results import Results

_DESCRIBERS = (
    answers.describe_missing_final_answers,
    scores.describe_plateau,
    scores.compare_scores_with_parallel,
    scores.describe_mix_scores,
    scores.describe_score_leader,
    stuck.describe_stuck_rate,
    forks.describe_recovery,
    forks.recommend_arm,
    stuck.describe_memory,
    stuck.describe_repeat,
    mixing.describe_mixing,
    switches.describe_switches,
    scores.describe_score_range,
    scaling.compare_with_parallel,
    scaling.describe_best_value,
    attractors.describe_hit_rate,
    attractors.describe_suboptimal_attractors,
    answers.describe_accuracy,
)


def collect_findings(results: Results) -> list[Finding]:
    """Return the findings that `results` support, in display order."""
    return [finding for describe in _DESCRIBERS if (finding := describe(results))]
