"""Findings on a scored run: whether its best score has plateaued, and which experiment scores higher."""

from collections import defaultdict
from statistics import fmean

from tts_async.config.job import SCORE_TOLERANCE
from tts_async.pipeline.analysis.claims.claim import get_configuration
from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.report.findings.finding import (
    INCONCLUSIVE,
    Finding,
    Sentence,
    cite_claim,
    describe_basis,
    format_comparison,
    format_difference,
    format_models,
    format_value,
)
from tts_async.pipeline.report.formatting import format_score, join_names
from tts_async.pipeline.report.links import link_to_row
from tts_async.pipeline.report.results import Results, Row, get_label, get_other_side

_CONDITIONS = {"attempts": "At equal attempts", "usd": "At equal cost", "tokens": "At equal tokens"}
_WIN_RATE_DEFINITION = (
    "Each trajectory is paired with those of the other side on the same problem. Ties are split, and a "
    "missing score loses. The verdict does not depend on the scale of the scores."
)
_MAX_SENTENCES = 4
# Where independent samples tie so often that at most this share improves late, no run can be below chance.
_NEGLIGIBLE_RATE = 0.1
_ANSWERS = {
    "lower": "No: it has plateaued.",
    "higher": "Yes, more often than by chance.",
    "saturated": "No, and neither does that of independent samples.",
    "within_noise": "Not clearly more or less often than by chance.",
}
_PHRASES = {
    "lower": "has plateaued for",
    "higher": "is still improving for",
    "saturated": "has stopped, as with independent samples, for",
}


def _format_configuration(results: Results, row: Row) -> str:
    return f"{results.format_short_method(row)} with {row['model']}"


def _classify_plateau(claim: Row) -> str:
    is_saturated = max(claim["value"], claim["other_value"]) <= _NEGLIGIBLE_RATE
    return "saturated" if is_saturated and claim["verdict"] == "within_noise" else str(claim["verdict"])


def _describe_improvement(results: Results, claim: Row) -> Sentence:
    """Return the sentence on the `late_improvement` row `claim`, with when and how much the score rose."""
    name = _format_configuration(results, claim)
    attempts, gains = (
        [row for row in results.collect_metric(metric) if get_configuration(row) == get_configuration(claim)]
        for metric in ("best_score_attempt", "late_gain")
    )
    gain = fmean(row["value"] for row in gains) if gains and not claim["interim"] else 0
    if sum(row["n"] for row in attempts) == 1 and not claim["interim"]:  # One trajectory has no useful rate.
        (row,) = attempts
        attempt_count = results.experiments[get_label(row)]["attempts"]
        text = (
            f"For {name}, attempt {row['value']:,.0f} of {attempt_count:,} was the first to come within "
            f"{SCORE_TOLERANCE:.2%} of the best score."
        )
        text += f" The second half added {format_score(gain)}." if gain else ""
        return Sentence(text, link_to_row(row["title"], "scores", *get_label(row), column=row["metric"]))
    comparison = format_comparison(claim, "of trajectories,", "would by chance")
    text = f"For {name}, it improved in the second half of {comparison}."
    return cite_claim(claim, text + (f" The mean gain was {format_score(gain)}." if gain else ""))


def describe_plateau(results: Results) -> Finding | None:
    """Return the headline on whether the best score still improves, or None without scored trajectories."""
    question = "Is the best score still improving?"
    if not (claims := results.get_rows("claims", claim="late_improvement")):
        if not any(results.get_metric(row, "best_score") for row in results.sequential_experiments):
            return None
        reason = "It requires finished trajectories of at least four attempts, with a score."
        return Finding([Sentence(reason)], question=question, answer=INCONCLUSIVE)
    names_by_class: dict[str, list[str]] = defaultdict(list)
    for claim in claims:
        names_by_class[_classify_plateau(claim)].append(_format_configuration(results, claim))
    if max(claim["problems"] for claim in claims) < MIN_PROBLEMS:
        answer = INCONCLUSIVE
    elif len(names_by_class) == 1:
        answer = _ANSWERS[next(iter(names_by_class))]
    else:
        parts = [
            f"{phrase} {join_names(names_by_class[name], 2)}"
            for name, phrase in _PHRASES.items()
            if name in names_by_class
        ]
        answer = f"It {', and '.join(parts)}."
    claims.sort(key=lambda claim: (claim["verdict"] == "within_noise", -claim["problems"]))
    sentences = [_describe_improvement(results, claim) for claim in claims[:_MAX_SENTENCES]]
    evidence = (
        "By chance, the best of independent scores is in the second half about half of the time, or less if "
        "parallel samples show that scores tie. A plateau may be at the highest possible score. "
    )
    if len({claim["problems"] for claim in claims}) > 1:
        evidence += f"For {_format_configuration(results, claims[0])}: "
    evidence += describe_basis(claims[0])
    if len(claims) > _MAX_SENTENCES:
        evidence += f" The table has all {len(claims)} methods and models."
    return Finding(sentences, evidence, question=question, answer=answer)


def cite_win_rate(results: Results, claim: Row, this: str, other: str) -> Sentence:
    """Return the sentence on the win rate `claim` of `this` over `other`, with their mean scores."""
    quantity = claim["metric"].removesuffix("_wins").replace("_", " ")
    text = (
        f"{_CONDITIONS[claim['matched']]}, {this} wins {format_value(claim, 'value')}% of pairings "
        f"on {quantity} and {other} {format_value(claim, 'other_value')}%: {format_difference(claim)}"
        f"{', within noise' * (claim['verdict'] == 'within_noise')}."
    )
    if mean := results.claims.get(f"{claim['claim']}_mean"):
        text += f" The means are {format_score(mean['value'])} and {format_score(mean['other_value'])}."
    return cite_claim(claim, text)


def describe_mix_scores(results: Results) -> Finding | None:
    """Return the headline that compares the scores of mixes and their primary models, or None without any."""
    if not (
        claims := [
            results.claims[name] for name in ("mix_best_score", "mix_final_score") if name in results.claims
        ]
    ):
        return None
    sentences = [
        cite_win_rate(results, claim, format_models(claim), f"{format_models(claim, 'other_models')} alone")
        for claim in claims
    ]
    changes = [
        f"{'raised' if claim['verdict'] == 'higher' else 'lowered'} the {name} score"
        f"{' on average' * bool(claim['opposite'])}"
        for claim, name in zip(claims, ("best", "final"), strict=False)
        if claim["verdict"] != "within_noise"
    ]
    return Finding(
        sentences,
        f"{_WIN_RATE_DEFINITION} {describe_basis(*claims)}",
        question="Did mixing models improve the score?",
        answer=f"It {' and '.join(changes)}." if changes else INCONCLUSIVE,
    )


def compare_scores_with_parallel(results: Results) -> Finding | None:
    """Return the headline on the best score of sequential against parallel sampling, or None without one."""
    names = ("best_score_vs_parallel", "best_score_vs_parallel_by_cost")
    if not (claims := [results.claims[name] for name in names if name in results.claims]):
        return None
    sentences = [
        cite_win_rate(
            results, claim, f"sequential scaling with {format_models(claim)}", _format_baseline(claim)
        )
        for claim in claims
    ]
    conditions: dict[str, list[str]] = defaultdict(list)
    for claim in claims:
        if claim["verdict"] != "within_noise":
            word = "Yes" if claim["verdict"] == "higher" else "No, it is worse"
            conditions[word + " on average" * bool(claim["opposite"])].append(
                _CONDITIONS[claim["matched"]].lower()
            )
    answer = " ".join(f"{word}, {' and '.join(items)}." for word, items in conditions.items())
    return Finding(
        sentences,
        f"The baseline is the exact best of k independent samples. {_WIN_RATE_DEFINITION} "
        f"{describe_basis(*claims)}",
        question="Does refinement beat independent samples?",
        answer=answer or INCONCLUSIVE,
    )


def _format_baseline(claim: Row) -> str:
    has_same_models = set(claim["models"]) == set(claim["other_models"])
    return "parallel sampling" + f" with {format_models(claim, 'other_models')}" * (not has_same_models)


def describe_score_leader(results: Results) -> Finding | None:
    """Return the headline on the method and model with the highest best score, or None without that claim."""
    if not (claim := results.claims.get("best_score_leader")):
        return None
    leader, rival = (_format_configuration(results, side) for side in (claim, get_other_side(claim)))
    return Finding(
        [cite_win_rate(results, claim, leader, rival)],
        f"The leader is compared with the rival over which its lead is least certain. "
        f"{describe_basis(claim)}",
        question="Which reaches the highest score?",
        answer=f"{leader}." if claim["verdict"] == "higher" else INCONCLUSIVE,
    )


def describe_score_range(results: Results) -> Finding | None:
    """Return the finding on the highest and lowest mean best score, or None if the run has no scores."""
    if not (rows := results.collect_metric("best_score")) or results.favors_fast_problems:
        return None
    rows = sorted(
        (row for row in rows if row["benchmark"] == rows[0]["benchmark"]), key=lambda row: -row["value"]
    )
    extremes = [rows[0], *rows[1:][-1:]]
    values = " and ".join(f"{format_score(row['value'])} for {row['title']}" for row in extremes)
    text = f"The mean best score {'lies between' if len(rows) > 2 else 'is'} {values}."
    return Finding(
        [Sentence(text)],
        "Each is measured at its own last attempt. Trajectories without any score are excluded.",
        [link_to_row(row["title"], "scores", *get_label(row), column="best_score") for row in extremes],
    )
