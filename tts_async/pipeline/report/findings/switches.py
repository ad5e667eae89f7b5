"""The finding on the randomised effect of a model switch."""

from tts_async.pipeline.report.findings.finding import Finding, cite_claim, describe_basis, format_comparison
from tts_async.pipeline.report.results import Results

_OUTCOMES = {
    "switch_repeat": "repeats its parent's final answer",
    "switch_score_repeat": "repeats its parent's score",
    "switch_improvement": "improves on its parent's score",
}


def describe_switches(results: Results) -> Finding | None:
    """Return the finding on switching models, or None if no experiment drew its models at random."""
    if not (claims := [results.claims[name] for name in _OUTCOMES if name in results.claims]):
        return None
    sentences = [
        cite_claim(
            claim,
            f"An answer {_OUTCOMES[claim['claim']]} in "
            f"{format_comparison(claim, 'of cases after a model switch', 'without one')}.",
        )
        for claim in claims
    ]
    evidence = (
        "The models were drawn at random, so the switch causes the difference. Both directions of a "
        "switch have equal weight. Models that merely answer differently also match each other less, so "
        f"fewer repeats are no evidence of better answers. {describe_basis(*claims)}"
    )
    return Finding(sentences, evidence, show_in_terminal="switch_improvement" in results.claims)
