"""Findings on how to spend compute: sequential against parallel sampling, and the best value."""

from tts_async.pipeline.report.findings.finding import (
    Finding,
    cite_claim,
    describe_basis,
    format_comparison,
    format_models,
    list_limitations,
)
from tts_async.pipeline.report.formatting import format_amount
from tts_async.pipeline.report.results import Results, Row, get_other_side

_CONDITIONS = {"attempts": "At equal attempts", "usd": "At equal cost", "tokens": "At equal tokens"}


def compare_with_parallel(results: Results) -> Finding | None:
    """Return the finding on the coverage of sequential versus parallel sampling, or None without a claim."""
    names = ("single_vs_parallel", "mix_vs_parallel", "vs_parallel_by_cost")
    if not (claims := [results.claims[name] for name in names if name in results.claims]):
        return None
    sentences = []
    for claim in claims:
        baseline = "for parallel samples"
        if set(claim["models"]) != set(claim["other_models"]):
            baseline += f" of {format_models(claim, 'other_models')}"
        comparison = format_comparison(claim, "for sequential scaling", baseline)
        text = f"{_CONDITIONS[claim['matched']]}, coverage with {format_models(claim)} is {comparison}."
        sentences.append(cite_claim(claim, text))
    is_decided = any(claim["verdict"] != "within_noise" for claim in claims)
    return Finding(sentences, describe_basis(*claims), show_in_terminal=is_decided)


def describe_best_value(results: Results) -> Finding | None:
    """Return the finding on the most accurate method at a common budget, or None without that claim."""
    if not (claim := results.claims.get("best_value")):
        return None
    leader, rival = (
        f"{results.format_short_method(side)} with {side['model']}" for side in (claim, get_other_side(claim))
    )
    is_decided = claim["verdict"] == "higher"
    conclusion = f"{leader} is the most accurate" if is_decided else "no method is clearly the most accurate"
    scope = f" on {claim['benchmark']}" if claim["benchmark"] and len(results.benchmarks) > 1 else ""
    comparison = format_comparison(claim, f"for {leader}", f"for {rival}")
    text = (
        f"Within {_format_budget(results, claim)} per problem, {conclusion}{scope}. Accuracy is {comparison}."
    )
    definition = (
        "The budget is the cost of each benchmark's median experiment, and a cheaper experiment is measured "
        "at its last state. The leader is compared with the rival over which its lead is least certain."
    )
    evidence = " ".join([definition, *list_limitations(claim)])
    return Finding([cite_claim(claim, text)], evidence, show_in_terminal=is_decided)


def _format_budget(results: Results, claim: Row) -> str:
    """Return the budget of the `best_value` claim, or its range if the claim covers several benchmarks."""
    rows = results.get_rows("budgets")
    budgets = [row["at"] for row in rows if claim["benchmark"] in (None, row["benchmark"])]
    lowest, highest = (
        format_amount(min(budgets), claim["matched"]),
        format_amount(max(budgets), claim["matched"]),
    )
    return lowest if lowest == highest else f"{lowest} to {highest}"
