"""Findings from the arms of a fork: what frees a stuck trajectory, and which arm is the best value."""

from collections.abc import Iterator
from operator import itemgetter

from tts_async.pipeline.analysis.claims.claim import get_configuration
from tts_async.pipeline.report.findings.finding import (
    INCONCLUSIVE,
    Finding,
    Sentence,
    cite_claim,
    describe_basis,
    format_comparison,
    format_difference,
    format_value,
)
from tts_async.pipeline.report.formatting import format_score, join_names
from tts_async.pipeline.report.results import Results, Row
from tts_async.pipeline.report.tables.forks import GAIN_UNITS, format_arm


def describe_recovery(results: Results) -> Finding | None:
    """Return which arms recover more often than both their control and guessing."""
    if not (claims := results.get_rows("claims", claim="fork_recovery")):
        return None
    claims = sorted(claims, key=itemgetter("difference"), reverse=True)
    sentences = [sentence for claim in claims for sentence in _describe_arm(results, claim)]
    evidence = (
        "Recovery is a change from an incorrect final answer at the fork state to a correct one at the last "
        f"state, or a new best score. Arms are paired by fork point. {describe_basis(claims[0])}"
    )
    if restart := _find_row(results, "claims", claims[0], claim="fork_beyond_restart"):
        text = f"A restart with independent samples recovers {format_value(restart, 'other_value')}%"
        text += f" at the fork points of {format_arm(results, claims[0])}." if len(claims) > 1 else "."
        sentences.append(cite_claim(restart, text))
    else:
        evidence += " The run has no independent samples of the source's model, so a restart is unmeasured."
    freeing_names = [format_arm(results, claim) for claim in claims if _frees_trajectories(results, claim)]
    answer = f"Continuing with {join_names(freeing_names)}." if freeing_names else INCONCLUSIVE
    return Finding(sentences, evidence, question="What frees a stuck trajectory?", answer=answer)


def _frees_trajectories(results: Results, arm: Row) -> bool:
    """Return whether a claim shows that `arm` beats both its control and guessing. Either of two does."""
    rows = (
        _find_row(results, "claims", arm, claim=name) for name in ("fork_beyond_guessing", "fork_best_value")
    )
    return any(row and row["verdict"] == "higher" for row in rows)


def _describe_arm(results: Results, recovery: Row) -> Iterator[Sentence]:
    """Yield the sentences on one arm, whose row of the claim `fork_recovery` is `recovery`."""
    guessing, restart, regression = (
        _find_row(results, "claims", recovery, claim=name)
        for name in ("fork_beyond_guessing", "fork_beyond_restart", "fork_regression")
    )
    sides = f"with {format_arm(results, recovery)}", f"with the control, {recovery['other_model']}"
    yield cite_claim(recovery, f"Recovery is {format_comparison(recovery, *sides)}.")
    if guessing and guessing["verdict"] == "within_noise" and recovery["verdict"] == "higher":
        yield cite_claim(guessing, "Guessing could recover as often.")
    if restart and restart["verdict"]:
        verb = "beats" if restart["verdict"] == "higher" else "does not clearly beat"
        yield cite_claim(restart, f"It {verb} a restart: {format_difference(restart)}.")
    if regression and regression["verdict"] == "higher":
        yield cite_claim(regression, f"It loses more correct answers: {format_difference(regression)}.")


def recommend_arm(results: Results) -> Finding | None:
    """Return the arms that have the most extra recoveries per cost, ahead of every alternative."""
    if not (claims := results.get_rows("claims", claim="fork_best_value")):
        return None
    names = [format_arm(results, claim) for claim in claims if claim["verdict"] == "higher"]
    return Finding(
        [cite_claim(claim, _describe_leader(results, claim)) for claim in claims],
        f"Extra recoveries are those beyond the control's. {describe_basis(*claims)}",
        question="Which model should be mixed in?",
        answer=f"{join_names(names)}." if names else "None is clearly better.",
    )


def _describe_leader(results: Results, claim: Row) -> str:
    """Return the text of `claim`, which is a row of `fork_best_value`."""
    gain = _find_row(results, "forks", claim, kind="fork_value") or claim
    if gain["value"] <= 0:
        return f"No arm recovered more often than the control, {gain['other_model']}."
    value, low, high = (format_score(gain[column]) for column in ("value", "low", "high"))
    alternative = {column: claim[f"other_{column}"] for column in ("method", "variant", "model")}
    is_rival = _find_row(results, "forks", alternative, kind="fork_value")
    alternative_name = format_arm(results, alternative) if is_rival else alternative["model"]
    verb = "is ahead of" if claim["verdict"] == "higher" else "is not clearly ahead of"
    return (
        f"{format_arm(results, claim)} has the most extra recoveries {GAIN_UNITS[claim['matched']]}: "
        f"{value} (uncorrected interval {low} to {high}). "
        f"It {verb} the closest alternative, {alternative_name}: {format_difference(claim)}."
    )


def _find_row(results: Results, table_name: str, arm: Row, **column_values: object) -> Row | None:
    rows = results.get_rows(table_name, **column_values)
    return next((row for row in rows if get_configuration(row) == get_configuration(arm)), None)
