"""Descriptive findings on the answers: how many have no final answer, and how many are correct."""

from tts_async.pipeline.report.caveats import sum_column
from tts_async.pipeline.report.findings.finding import (
    Finding,
    Sentence,
    describe_extremes,
    format_range,
    link_extremes,
)
from tts_async.pipeline.report.formatting import format_integer_percent, join_names
from tts_async.pipeline.report.links import link_to_row
from tts_async.pipeline.report.results import Results, Row, get_label
from tts_async.utils.text import format_count

# The share of an experiment's answers without a final answer at which the report warns.
_MIN_NO_FINAL_SHARE = 0.1
_MAX_LINKS = 4
_MAX_EXAMPLES = 3
_MAX_EXAMPLE_LENGTH = 80


def describe_missing_final_answers(results: Results) -> Finding | None:
    """Return a warning with example replies if an experiment often has no final answer, or else None."""
    experiments = [
        row
        for row in results.experiments.values()
        if (row["no_final"] or 0) >= max(1, _MIN_NO_FINAL_SHARE * (row["answers"] or 0))
        and not results.is_score_only(row)
    ]
    if not experiments:
        return None
    if all(row["empty"] == row["answers"] for row in experiments) and results.run.manifest.imported_from:
        text = "The imported answers have no text, so their repetition cannot be measured."
        return Finding([Sentence(text)], show_in_terminal=True)
    percent = format_integer_percent(sum_column(experiments, "no_final") / sum_column(experiments, "answers"))
    titles = [results.format_title(experiment) for experiment in experiments]
    scope = "" if len(experiments) == len(results.experiments) else f" of {join_names(titles, 2)}"
    statement = (
        f"No final answer was found in {percent}% of the answers{scope}, so interpret the results with "
        "caution. These replies end like this:"
    )
    links = [
        link_to_row(title, "completeness", *get_label(experiment), column="no_final")
        for title, experiment in zip(titles, experiments, strict=True)
    ]
    return Finding(
        [Sentence(statement)],
        _explain_missing_final_answers(results, experiments),
        links[:_MAX_LINKS],
        show_in_terminal=True,
        examples=_read_examples(results, experiments),
    )


def _explain_missing_final_answers(results: Results, experiments: list[Row]) -> str:
    """Return how many answers of `experiments` lack a final answer, how they count, and what to change."""
    missing_count, answer_count = sum_column(experiments, "no_final"), sum_column(experiments, "answers")
    truncated_count = sum_column(experiments, "truncated")
    if 2 * truncated_count >= missing_count:
        advice = f"The token limit truncated {format_count(truncated_count, 'answer')}: increase max_tokens."
    else:
        advice = "If they do state an answer, request another format, or set an extractor for the benchmark."
    metrics = ("accuracy", "coverage")  # A graded tree has only the second.
    is_graded = any(results.get_metric(experiment, name) for experiment in experiments for name in metrics)
    treatment = "They count as incorrect." if is_graded else "They are not graded."
    return f"That is {missing_count:,} of {answer_count:,} answers. {treatment} {advice}"


def _read_examples(results: Results, experiments: list[Row]) -> tuple[str, ...]:
    """Return the distinct endings of a few replies of `experiments` that have no final answer."""
    keys = sorted(key for experiment in experiments for key in experiment["no_final_keys"])[:_MAX_EXAMPLES]
    texts = results.run.open_table("answers").fetch_rows(keys, ["key", "text"]).sort("key")["text"]
    return tuple(dict.fromkeys(_format_example(text or "") for text in texts))


def _format_example(text: str) -> str:
    """Return the end of `text` on one line."""
    # The slice avoids splitting a long reply, and leaves room for whitespace that is then collapsed.
    line = " ".join(text[-10 * _MAX_EXAMPLE_LENGTH :].split())
    if len(line) > _MAX_EXAMPLE_LENGTH:
        return f"…{line[-_MAX_EXAMPLE_LENGTH:]}"
    return line or "(empty)"


def describe_accuracy(results: Results) -> Finding | None:
    """Return the finding on the range of accuracy over experiments, and of coverage if that differs."""
    accuracy_rows, coverage_rows = results.collect_metric("accuracy"), results.collect_metric("coverage")
    # These rows cover every finished group, and the chart beside the finding only the completed prefix.
    if not accuracy_rows or results.prefix_share < 1:
        return None
    statement = f"The final output was correct in {format_range(accuracy_rows)} of trajectories"
    sources = link_extremes(accuracy_rows, "outcomes")
    if coverage_rows and format_range(coverage_rows) != format_range(accuracy_rows):
        statement += f", and at least one attempt was correct in {format_range(coverage_rows)}"
        titles = {link.text for link in sources}
        sources += [link for link in link_extremes(coverage_rows, "outcomes") if link.text not in titles]
    return Finding([Sentence(f"{statement}.")], describe_extremes(accuracy_rows, "trajectory"), sources)
