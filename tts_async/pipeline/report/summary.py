"""The summary that the terminal shows after a run: the main findings and one small table."""

from collections import defaultdict
from dataclasses import dataclass

from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.analysis.metrics import METRICS
from tts_async.pipeline.report import caveats
from tts_async.pipeline.report.decision import describe_decision
from tts_async.pipeline.report.findings import collect_findings
from tts_async.pipeline.report.formatting import format_integer_percent, format_score
from tts_async.pipeline.report.results import Results, Row
from tts_async.store.run import Run
from tts_async.utils.text import escape_unprintable, format_count, format_usd

_MAX_ROWS = 10
_METRIC_DEFINITIONS = {
    "stuck_rate": "the share of trajectories whose last three states have one incorrect final answer",
    "repeat": "how much a trajectory repeats its answer, from 0% (like independent samples) to 100%",
    "coverage": "the share of trajectories with at least one correct answer",
    "accuracy": "the share of trajectories whose final output is correct",
    "best_score": "the mean of each trajectory's highest score",
    "final_score": "the mean score of each trajectory's final output",
}
# A term is defined in the notes only if a sentence uses it.
_TERM_DEFINITIONS = {
    "memory": "how much more an answer repeats the previous state than other seeds' answers do, up to 100%",
    "within noise": "could be chance with this number of problems; a real difference may still exist",
}


@dataclass(frozen=True)
class TerminalSummary:
    sentences: list[str]
    table: list[list[str]]  # The first row is the header. Empty if nothing was measured.
    notes: list[str]


def summarize_run(run: Run) -> TerminalSummary:
    """Return the notices, main findings, table and notes that the terminal shows for `run`."""
    results = Results(run)
    sentences = caveats.collect_notices(results)
    if decision := describe_decision(results):
        sentences.append(decision)
    for finding in collect_findings(results):
        if finding.question:
            sentences.append(escape_unprintable(f"{finding.question} {finding.answer}"))
            sentences += (f"  {escape_unprintable(sentence.text)}" for sentence in finding.sentences)
        elif finding.show_in_terminal:
            sentences += (escape_unprintable(sentence.text) for sentence in finding.sentences)
            sentences += (f"  {escape_unprintable(example)}" for example in finding.examples)
    if results.claims and max(claim["problems"] for claim in results.claims.values()) < MIN_PROBLEMS:
        sentences.append(caveats.TOO_FEW_PROBLEMS_NOTICE)
    text = " ".join(sentences).lower()
    definitions = [f"{term}: {definition}." for term, definition in _TERM_DEFINITIONS.items() if term in text]
    metrics = _build_table(results)
    return TerminalSummary(sentences, metrics.table, definitions + metrics.notes + _list_data_notes(results))


def _list_data_notes(results: Results) -> list[str]:
    """Return notes on missing data, truncated answers and answers without a gold answer."""
    experiments = results.experiments.values()
    notes = []
    if not caveats.describe_partial_run(results) and caveats.list_missing_data(experiments):
        notes.append(caveats.describe_completeness(experiments))
    if truncated_count := caveats.sum_column(experiments, "truncated"):
        answers = format_count(caveats.sum_column(experiments, "answers"), "answer")
        notes.append(f"{truncated_count:,} of {answers} reached the token limit.")
    needing_gold = [row for row in experiments if not results.is_score_only(row)]
    if no_gold_count := caveats.sum_column(needing_gold, "no_gold"):
        answers = format_count(no_gold_count, "answer")
        notes.append(f"Coverage and accuracy exclude {answers} to problems with no gold answer.")
    return notes


def _build_table(results: Results) -> TerminalSummary:
    """Return a summary with only a table and its notes. A row pools a method and model over benchmarks."""
    metrics = [name for name in _METRIC_DEFINITIONS if results.collect_metric(name)]
    if not metrics or results.favors_fast_problems:
        return TerminalSummary(sentences=[], table=[], notes=[])
    experiments_by_key: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for experiment in results.experiments.values():
        experiments_by_key[results.format_short_method(experiment), experiment["model"]].append(experiment)
    keys = _select_row_keys(results, list(experiments_by_key))
    has_costs = all(experiment["usd"] for key in keys for experiment in experiments_by_key[key])

    table = [["method", "model", *metrics, *(["cost"] if has_costs else [])]]
    for key in keys:
        experiments = experiments_by_key[key]
        cells = [*map(escape_unprintable, key)]
        cells += (_format_pooled_metric(results, experiments, metric) for metric in metrics)
        if has_costs:
            cells.append(format_usd(sum(experiment["usd"] for experiment in experiments)))
        table.append(cells)

    notes = [f"{metric}: {_METRIC_DEFINITIONS[metric]}." for metric in metrics]
    if has_costs:
        notes.append("cost: the cost of generating all the answers in the row.")
    if len(results.benchmarks) > 1:
        notes.append("Each row pools all the benchmarks of its method and model.")
    if omitted_count := len(experiments_by_key) - len(keys):
        notes.append(f"The report has {format_count(omitted_count, 'more row')}.")
    return TerminalSummary(sentences=[], table=table, notes=notes)


def _select_row_keys(results: Results, keys: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return at most _MAX_ROWS of `keys`, which are pairs of a method and a model setting.

    If there are too many, only those of the main mix and its primary model are kept.
    """
    if len(keys) > _MAX_ROWS and results.main_mix:
        main_models = (results.main_mix, results.job.get_members(results.main_mix)[0])
        keys = [(method, model) for method, model in keys if model in main_models]
    return keys[:_MAX_ROWS]


def _format_pooled_metric(results: Results, experiments: list[Row], metric: str) -> str:
    """Return the mean of `metric` over `experiments`, weighted by sample size, or "-" if none has it."""
    rows = [row for experiment in experiments if (row := results.get_metric(experiment, metric))]
    if not (sample_size := sum(row["n"] for row in rows)):
        return "-"
    mean = sum(row["value"] * row["n"] for row in rows) / sample_size
    return format_score(mean) if METRICS[metric].kind == "mean" else f"{format_integer_percent(mean)}%"
