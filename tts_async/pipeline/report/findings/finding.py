"""The `Finding` type, and the phrases with which findings quote claims and metrics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from tts_async.pipeline.analysis.claims import CLAIMS
from tts_async.pipeline.analysis.claims.claim import get_configuration
from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.report.caveats import TOO_FEW_PROBLEMS_NOTICE
from tts_async.pipeline.report.formatting import format_percent, format_points, format_score, join_names
from tts_async.pipeline.report.links import Link, link_to_row
from tts_async.pipeline.report.results import Row, get_label
from tts_async.utils.text import format_count

INCONCLUSIVE = "This run cannot tell."


class Sentence(NamedTuple):
    text: str
    source: Link | None = None  # The table row that contains the sentence's numbers.


@dataclass(frozen=True)
class Finding:
    """One result. With a `question` and its short `answer`, it is a headline, also in the terminal."""

    sentences: Sequence[Sentence]
    evidence: str = ""  # Definitions and the basis of the numbers.
    links: Sequence[Link] = ()  # Further table rows that it quotes.
    question: str = ""
    answer: str = ""
    show_in_terminal: bool = False
    examples: tuple[str, ...] = ()

    @property
    def statement(self) -> str:
        return " ".join(sentence.text for sentence in self.sentences)

    @property
    def sources(self) -> list[Link]:
        return list(dict.fromkeys([*(source for _, source in self.sentences if source), *self.links]))


def make_unanswered(question: str, reason: str) -> Finding:
    """Return a headline that says that the run cannot answer `question`, and gives the `reason`."""
    return Finding([Sentence(reason)], question=question, answer=INCONCLUSIVE)


def get_claim_key(claim: Row) -> tuple[str, ...]:
    """Return the key of the row of `claim` in the claims table."""
    name = claim["claim"]
    return (name, *get_configuration(claim)) if CLAIMS[name].is_per_configuration else (name,)


def cite_claim(claim: Row, text: str) -> Sentence:
    """Return the sentence `text` with a link to the row of `claim`."""
    return Sentence(
        text, link_to_row(CLAIMS[claim["claim"]].title, "claims", *get_claim_key(claim), column="estimate")
    )


def format_value(claim: Row, column: str, *, signed: bool = False) -> str:
    """Return the number in `column` of `claim` without a unit: in percent, or as a score."""
    if _is_percentage(claim):
        return format_points(claim[column]) if signed else format_percent(claim[column])
    return format_score(claim[column], signed=signed)


def format_estimate(claim: Row) -> str:
    """Return a `claim` on one quantity in the form "60.0% (52.0 to 68.0)"."""
    return _format_with_unit(claim, "value") + _format_interval(claim, signed=False)


def format_difference(claim: Row) -> str:
    """Return the difference of `claim` in the form "+10.0 points (+5.0 to +15.0)"."""
    unit = " points" if _is_percentage(claim) else ""
    return f"{format_value(claim, 'difference', signed=True)}{unit}{_format_interval(claim, signed=True)}"


def format_comparison(claim: Row, this: str, other: str) -> str:
    """Return `claim` in the form "60.0% `this` and 50.0% `other`: +10.0 points (+5.0 to +15.0)"."""
    this_value, other_value = _format_with_unit(claim, "value"), _format_with_unit(claim, "other_value")
    qualifier = ", within noise" if claim["verdict"] == "within_noise" else ""
    return f"{this_value} {this} and {other_value} {other}: {format_difference(claim)}{qualifier}"


def _is_percentage(claim: Row) -> bool:
    return CLAIMS[claim["claim"]].is_percentage


def _format_with_unit(claim: Row, column: str) -> str:
    return format_value(claim, column) + ("%" if _is_percentage(claim) else "")


def _format_interval(claim: Row, *, signed: bool) -> str:
    """Return the interval of `claim` in parentheses, or "" if it has too few problems for one."""
    if claim["problems"] < MIN_PROBLEMS and CLAIMS[claim["claim"]].role != "proportion":
        return ""
    if _needs_more_problems(claim):
        return " (no interval yet)"
    return f" ({format_value(claim, 'low', signed=signed)} to {format_value(claim, 'high', signed=signed)})"


def _needs_more_problems(claim: Row) -> bool:
    """Return whether `claim` is from an unfinished run, and its interval still spans all possible values."""
    return bool(claim["interim"] and _is_percentage(claim) and claim["low"] <= -1 and claim["high"] >= 1)


def format_models(claim: Row, column: str = "models") -> str:
    """Return the model settings of one side of `claim`. `column` is "models" or "other_models"."""
    return join_names(claim[column])


def format_distinct_models(rows: list[Row]) -> str:
    """Return the model settings of `rows`, each of which belongs to one experiment."""
    return join_names(list(dict.fromkeys(row["model"] for row in rows)))


def describe_basis(*claims: Row) -> str:
    """Return sentences on the experiments and problems behind each of `claims`, and on what limits them."""
    titles_by_basis: dict[str, list[str]] = defaultdict(list)
    for claim in claims:
        unit = "independent seed block" if claim.get("over_seeds") else "distinct problem"
        basis = (
            f"{format_count(claim['experiments'], 'experiment')} on {format_count(claim['problems'], unit)}"
        )
        titles_by_basis[basis].append(f"“{CLAIMS[claim['claim']].title}”")
    if len(titles_by_basis) == 1:
        sentences = [f"Based on {basis}." for basis in titles_by_basis]
    else:
        sentences = [f"{join_names(titles)}: {basis}." for basis, titles in titles_by_basis.items()]
    return " ".join([*sentences, *list_limitations(*claims)])


def list_limitations(*claims: Row) -> list[str]:
    """Return sentences on why the intervals of `claims` are absent or widened."""
    sentences = []
    if min(claim["problems"] for claim in claims) < MIN_PROBLEMS:
        sentences.append(TOO_FEW_PROBLEMS_NOTICE)
    elif any(map(_needs_more_problems, claims)):
        sentences.append("An interval that stays valid while the run is unfinished needs more problems.")
    has_missing_data = any(claim["least"] is not None for claim in claims)
    if has_missing_data:
        sentences.append("The intervals allow for the worst case of failed trajectories and missing answers.")
    return sentences


def format_range(rows: list[Row]) -> str:
    """Return the range of the values of `rows`, which come from the `metrics` table."""
    values = [row["value"] for row in rows]
    minimum, maximum = format_percent(min(values)), format_percent(max(values))
    return f"{minimum}%" if minimum == maximum else f"{minimum}% to {maximum}%"


def link_extremes(rows: list[Row], table_name: str) -> list[Link]:
    """Return links to the highest and lowest of `rows` in the table `table_name`, or one if they coincide."""
    extremes = max(rows, key=itemgetter("value")), min(rows, key=itemgetter("value"))
    links = [link_to_row(row["title"], table_name, *get_label(row), column=row["metric"]) for row in extremes]
    return list(dict.fromkeys(links))


def describe_extremes(rows: list[Row], noun: str) -> str:
    """Return sentences on the highest and lowest of `rows`. `noun` names what their `n` counts."""

    def describe_row(row: Row) -> str:
        """Return the experiment's title and the metric's value in `row`, with its interval.

        `low` and `high` bound the interval. If data is missing, `least` and `most` bound the value that
        complete data could have given.
        """
        interval = f"95% interval {format_percent(row['low'])} to {format_percent(row['high'])}"
        if row["least"] is not None:
            interval += (
                f"; {format_percent(row['least'])} to {format_percent(row['most'])} allowing for missing data"
            )
        return (
            f"{row['title']}, {format_percent(row['value'])}% of {format_count(row['n'], noun)} ({interval})."
        )

    lowest, highest = min(rows, key=itemgetter("value")), max(rows, key=itemgetter("value"))
    if lowest["value"] == highest["value"]:
        return describe_row(highest)
    return f"Highest: {describe_row(highest)} Lowest: {describe_row(lowest)}"
