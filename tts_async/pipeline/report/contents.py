"""The registry of the report's tables and figures. A name here is also the stem of the exported files.

To add one, register its builder and list its name in `SECTIONS`.
"""

from collections.abc import Callable

from tts_async.pipeline.report.figures import charts
from tts_async.pipeline.report.figures.layout import SeriesStyles
from tts_async.pipeline.report.figures.specs import Chart
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.tables import accounting, attractors, comparisons, forks, outcomes, scores
from tts_async.pipeline.report.tables.cells import Table

TABLE_BUILDERS: dict[str, Callable[[Results, PaperValues], Table]] = {
    "claims": comparisons.build_claims_table,
    "repetition": attractors.build_repetition_table,
    "attractors": attractors.build_attractors_table,
    "endings": attractors.build_endings_table,
    "escapes": attractors.build_escapes_table,
    "averages": comparisons.build_averages_table,
    "cluster_quality": attractors.build_cluster_quality_table,
    "sensitivity": attractors.build_sensitivity_table,
    "judges": outcomes.build_judges_table,
    "lone_verdicts": outcomes.build_lone_verdicts_table,
    "best_value": outcomes.build_best_value_table,
    "breakdown": outcomes.build_breakdown_table,
    "hosts": accounting.build_hosts_table,
    "outcomes": outcomes.build_outcomes_table,
    "forks": forks.build_forks_table,
    "scores": scores.build_scores_table,
    "score_comparisons": comparisons.build_score_comparisons_table,
    "stopping": outcomes.build_stopping_table,
    "mix_vs_primary": comparisons.build_mix_outcomes_table,
    "mix_vs_primary_attractors": comparisons.build_mix_attractors_table,
    "sequential_vs_parallel": comparisons.build_sequential_vs_parallel_table,
    "solved": comparisons.build_solved_table,
    "only_mix": comparisons.build_only_mix_table,
    "comparisons_by": comparisons.build_comparison_breakdown_table,
    "usage": accounting.build_usage_table,
    "failures": accounting.build_failures_table,
    "completeness": accounting.build_completeness_table,
}
CHART_BUILDERS: dict[str, Callable[[Results, SeriesStyles], Chart | None]] = {
    "best_score": charts.build_best_score_chart,
    "final_score": charts.build_final_score_chart,
    "hit_rate": charts.build_hit_rate_chart,
    "coverage_by_entry": charts.build_coverage_by_entry_chart,
    "coverage": charts.build_coverage_chart,
    "coverage_by_cost": charts.build_coverage_by_cost_chart,
    "accuracy": charts.build_accuracy_chart,
    "accuracy_by_compute": charts.build_accuracy_by_compute_chart,
    "sampling": charts.build_sampling_chart,
    "solved_by": charts.build_solved_by_chart,
    "pools": charts.build_other_mixes_chart,
    "concentration": charts.build_concentration_chart,
    "annealing": charts.build_annealing_chart,
    "temperature": charts.build_temperature_chart,
}
# The sections of the page, with their tables and figures in display order.
SECTIONS = {
    "Scores": ("best_score", "scores", "score_comparisons", "final_score"),
    "Forks": ("forks",),
    "Attractors": ("repetition", "attractors", "hit_rate", "coverage_by_entry", "endings"),
    "Outcomes": (
        "accuracy_by_compute",
        "best_value",
        "sampling",
        "coverage",
        "coverage_by_cost",
        "accuracy",
        "temperature",
        "outcomes",
        "stopping",
        "breakdown",
    ),
    "Comparisons": (
        "claims",
        "averages",
        "mix_vs_primary_attractors",
        "escapes",
        "mix_vs_primary",
        "solved_by",
        "pools",
        "concentration",
        "annealing",
        "sequential_vs_parallel",
        "solved",
        "only_mix",
        "comparisons_by",
    ),
    "Checks": ("cluster_quality", "sensitivity", "judges", "lone_verdicts"),
    "Accounting": ("usage", "hosts", "failures", "completeness"),
}
