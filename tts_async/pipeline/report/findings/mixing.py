"""The finding on whether mixing models led to correct answers, or only to different ones."""

from statistics import fmean

from tts_async.pipeline.report.findings.finding import (
    INCONCLUSIVE,
    Finding,
    Sentence,
    cite_claim,
    describe_basis,
    format_comparison,
    format_models,
    make_unanswered,
)
from tts_async.pipeline.report.results import Results, Row

_QUESTION = "Did mixing models help?"
_CLAIM_NAMES = ("mix_accuracy", "mix_coverage", "mix_memory")
_TITLES_BY_METRIC = {
    "accuracy": "Accuracy",
    "coverage": "Coverage",
    "primary_memory": "The primary model's memory",
    "memory": "Memory over all answers",
}


def describe_mixing(results: Results) -> Finding | None:
    """Return the headline that compares mixes with their primary models, or None if the run has no mix."""
    if results.has_only_scores:
        return None
    claims = [results.claims[name] for name in _CLAIM_NAMES if name in results.claims]
    if not claims:
        has_finished = any(experiment["finished"] for experiment in results.experiments.values())
        reason = "It requires problems that a mix and its primary model alone both finished, with one method."
        return make_unanswered(_QUESTION, reason) if results.main_mix and has_finished else None
    sentences, controls = [], []
    for claim in claims:
        sentences.append(_describe_difference(claim))
        if claim["claim"] == "mix_coverage" and claim["verdict"] == "higher":
            control = results.claims.get("mix_coverage_beyond_chance")
            sentences.append(_describe_coverage_control(control))
            controls = [control] if control else []
    evidence = (
        "Any added variety raises coverage, so a gain in coverage counts only beyond that of sampling the "
        f"primary model afresh and guessing. {describe_basis(*claims, *controls)}"
    )
    if "mix_memory" in results.claims:
        evidence += (
            " Memory is compared on the primary model's answers and on all; the less certain is shown, or "
            "the increase if their signs differ."
        )
    return Finding(sentences, evidence, question=_QUESTION, answer=_choose_answer(results))


def _describe_difference(claim: Row) -> Sentence:
    """Return the sentence that states `claim`, a difference between mixes and their primary models."""
    mixes, primary_models = format_models(claim), format_models(claim, "other_models")
    comparison = format_comparison(claim, f"with {mixes}", f"with {primary_models} alone")
    return cite_claim(claim, f"{_TITLES_BY_METRIC[claim['metric']]} is {comparison}.")


def _describe_coverage_control(control: Row | None) -> Sentence:
    """Return the sentence on the claim `mix_coverage_beyond_chance`. `control` is its row, if it has one."""
    if not control:
        return Sentence("Its control requires gold answers and parallel samples of the primary model.")
    comparison = format_comparison(control, "for the mix", "for restarting and guessing")
    return cite_claim(control, f"At equal attempts, it is {comparison}.")


def _choose_answer(results: Results) -> str:
    """Return the short answer to whether mixing helped, from the verdicts of the claims on mixes."""
    accuracy, coverage, beyond_chance, memory = (
        results.claims.get(name, {}).get("verdict")
        for name in ("mix_accuracy", "mix_coverage", "mix_coverage_beyond_chance", "mix_memory")
    )
    if accuracy == "higher" and coverage == "lower":
        return "It raised accuracy and lowered coverage."
    if accuracy == "higher":
        return _qualify_gain(results, "accuracy")
    if beyond_chance == "higher" and accuracy == "lower":
        return "It raised coverage and lowered accuracy."
    if beyond_chance == "higher":
        return _qualify_gain(results, "coverage")
    if "lower" in (accuracy, coverage):
        metric = "accuracy" if accuracy == "lower" else "coverage"
        has_exceptions = results.claims[f"mix_{metric}"]["opposite"] > 0
        return f"No. It lowered {metric} on average." if has_exceptions else f"No. It lowered {metric}."
    if coverage == "higher":
        return "Not shown: restarting or guessing could explain its higher coverage."
    if memory == "lower":
        return "Not shown: it led to different answers, but not clearly to correct ones."
    return INCONCLUSIVE


def _qualify_gain(results: Results, metric: str) -> str:
    """Return the answer for an established gain in `metric`, with any exception that the tables show."""
    claim = results.claims[f"mix_{metric}"]
    if member := _find_better_member(results, claim, metric):
        return f"It raised {metric}, but {member} alone did at least as well."
    if claim["opposite"]:  # Some experiments have a difference of the other sign.
        return f"Yes, in {metric} on average, but not in every experiment."
    return f"Yes, in {metric}."


def _find_better_member(results: Results, claim: Row, metric: str) -> str | None:
    """Return another model of a mix in `claim` whose mean `metric` alone is at least the mix's, if any."""
    rows = results.collect_metric(metric)
    for mix in claim["models"]:
        for member in results.job.get_members(mix)[1:]:
            leads = [
                alone["value"] - row["value"]
                for row in rows
                if row["model"] == mix and (alone := results.get_metric(row | {"model": member}, metric))
            ]
            if leads and fmean(leads) >= 0:
                return member
    return None
