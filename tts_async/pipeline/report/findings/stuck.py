"""Findings on how many trajectories got stuck, and on whether that is due to memory."""

from tts_async.pipeline.report.findings.finding import (
    INCONCLUSIVE,
    Finding,
    Sentence,
    cite_claim,
    describe_basis,
    format_distinct_models,
    format_estimate,
    format_models,
    format_range,
    link_extremes,
    make_unanswered,
)
from tts_async.pipeline.report.formatting import format_integer_percent, format_percent
from tts_async.pipeline.report.results import Results
from tts_async.utils.text import format_count

# Memory whose whole interval is this close to 0 is reported as absent rather than as undetermined.
_NEGLIGIBLE_MEMORY = 0.1
_MEMORY_DEFINITIONS = {
    "memory": "Memory is how much more often an answer repeats the previous state than the answers of other "
    "seeds do. It is 100% if the answer never changes.",
    "text_memory": "Text memory is how much more an answer's embedding resembles its parent's than those of "
    "other seeds do. It is 100% if the text never changes.",
}
_REPEAT_DEFINITION = (
    "The repeat metric is 0% if the late answers of a trajectory vary as much as independent samples, and "
    "100% if they never change."
)


def describe_stuck_rate(results: Results) -> Finding | None:
    """Return the headline on the share of trajectories that ended stuck, or None if none could."""
    question = "How many trajectories got stuck?"
    if not (claim := results.claims.get("stuck_rate")):
        reason = "It requires finished trajectories of at least three states, with graded final answers."
        if any(experiment.is_tree for experiment in results.job.experiments):
            reason += " A tree has no last state."
        return make_unanswered(question, reason) if _expects_answer(results) else None
    control = results.claims.get("stuck_rate_independent")
    chance = (
        f"independent samples would give {format_percent(control['value'])}%"
        if control
        else "the chance level is unknown"
    )
    text = (
        f"With {format_models(claim)}, {format_estimate(claim)} ended stuck on an incorrect answer; {chance}."
    )
    evidence = f"Stuck means that the last three states have one incorrect answer. {describe_basis(claim)}"
    rows = [row for row in results.collect_metric("stuck_rate") if row["model"] in claim["models"]]
    if len(rows) > 1 and not claim["interim"]:
        evidence += f" By experiment, it is {format_range(rows)}."
    return Finding(
        [cite_claim(claim, text)],
        evidence,
        question=question,
        answer=f"{format_integer_percent(claim['value'])}%.",
    )


def describe_memory(results: Results) -> Finding | None:
    """Return the headline on whether answers depend on the earlier ones, or None if none could."""
    question = "Do answers depend on the earlier ones?"
    if not (claim := results.claims.get("memory") or results.claims.get("text_memory")):
        reason = (
            "It requires answers that vary, from a model or a mix without a policy."
            if any(experiment["seeds"] > 1 for experiment in results.sequential_experiments)
            else "It requires two seeds for a problem, because the other seed is the chance control."
        )
        return make_unanswered(question, reason) if _expects_answer(results) else None
    is_negligible = max(claim["high"], -claim["low"]) < _NEGLIGIBLE_MEMORY
    answer = {
        "higher": "Yes.",
        "lower": "Yes: they avoid the previous answer.",
        "within_noise": "Little or not at all." if is_negligible else INCONCLUSIVE,
    }[claim["verdict"]]
    name = claim["claim"].replace("_", " ")
    text = (
        f"With {format_models(claim)}, {name} is {format_estimate(claim)}; independent answers would give 0%."
    )
    evidence = f"{_MEMORY_DEFINITIONS[claim['claim']]} {describe_basis(claim)}"
    return Finding([cite_claim(claim, text)], evidence, question=question, answer=answer)


def describe_repeat(results: Results) -> Finding | None:
    """Return the finding on the repeat metric. The terminal shows it only where memory is not established."""
    if not (claim := results.claims.get("repeat")):
        return _describe_untested_repeat(results)
    conclusion = {
        "higher": "Late answers agree more than independent samples",
        "lower": "Late answers agree less than independent samples",
        "within_noise": "This run cannot tell whether late answers agree more than independent samples",
    }[claim["verdict"]]
    memory = results.claims.get("memory", {})
    # An inconclusive test of memory does not rule it out as the cause: its interval must be too low.
    is_memory_ruled_out = memory.get("verdict") == "within_noise" and memory["high"] < claim["value"]
    if claim["verdict"] == "higher" and is_memory_ruled_out:
        conclusion = "Refinement narrows the distribution of answers"
    text = (
        f"{conclusion}: with {format_models(claim)}, the repeat metric is {format_estimate(claim)}, "
        "against 0% for independent samples."
    )
    caveat = "A shift that all seeds share raises it without any memory."
    return Finding(
        [cite_claim(claim, text)],
        f"{_REPEAT_DEFINITION} {caveat} {describe_basis(claim)}",
        show_in_terminal=memory.get("verdict") != "higher" and claim["verdict"] != "within_noise",
    )


def _describe_untested_repeat(results: Results) -> Finding | None:
    """Return the range of `repeat` for mixes with changing weights, which no claim tests, or else None."""
    rows = [row for row in results.collect_metric("repeat") if results.job.depends_on_length(row["model"])]
    if not rows:
        return None
    caveat = "A mix whose weights change during a trajectory can raise it with no memory."
    return Finding(
        [Sentence(f"With {format_distinct_models(rows)}, the repeat metric is {format_range(rows)}.")],
        f"{_REPEAT_DEFINITION} {caveat} Based on {format_count(len(rows), 'experiment')}.",
        link_extremes(rows, "repetition"),
    )


def _expects_answer(results: Results) -> bool:
    """Return whether a question on getting stuck should be shown even if the run cannot answer it.

    That is so once a sequential experiment has finished a group, unless the run has only scores.
    """
    has_finished = any(experiment["finished"] for experiment in results.sequential_experiments)
    return has_finished and not results.has_only_scores
