"""The summary screen's chart of each arm's recovery, and of its difference from its control's."""

from dataclasses import dataclass
from math import ceil

from tts_async.pipeline.analysis.inference.intervals import MIN_PROBLEMS
from tts_async.pipeline.report.findings.finding import Finding, format_difference
from tts_async.pipeline.report.findings.forks import describe_recovery
from tts_async.pipeline.report.formatting import format_percent
from tts_async.pipeline.report.links import build_screen_url
from tts_async.pipeline.report.results import Results, Row
from tts_async.pipeline.report.tables.forks import format_arm


@dataclass(frozen=True)
class ArmRow:
    name: str
    url: str  # The problems on which it was forked.
    recovery: str
    control: str
    control_recovery: str
    difference: str
    verdict: str | None
    # Positions on the axis, in percent of its length.
    estimate: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class ForkChart:
    finding: Finding  # The headline that the chart illustrates.
    rows: list[ArmRow]
    max_points: int  # The axis runs from minus this difference to plus it.


def build_fork_chart(results: Results) -> ForkChart | None:
    """Return a row for each arm that has the claim `fork_recovery`, or None if there is none."""
    if not (finding := describe_recovery(results)):
        return None
    claims = results.get_rows("claims", claim="fork_recovery")
    claims.sort(key=lambda claim: -claim["difference"])
    largest = max(abs(value) for claim in claims for value in (claim["difference"], *_get_interval(claim)))
    max_points = 10 * max(1, ceil(10 * largest))
    return ForkChart(finding, [_build_row(results, claim, max_points) for claim in claims], max_points)


def _get_interval(claim: Row) -> tuple[float, ...]:
    """Return the bounds of `claim` within the possible differences, or () if it has too few problems."""
    return (max(-1, claim["low"]), min(1, claim["high"])) if claim["problems"] >= MIN_PROBLEMS else ()


def _build_row(results: Results, claim: Row, max_points: int) -> ArmRow:
    def locate(difference: float) -> float:
        return round(50 + 50 * 100 * difference / max_points, 2)

    arm = {name: claim[name] for name in ("method", "variant", "model")}
    bounds = _get_interval(claim)
    return ArmRow(
        name=format_arm(results, claim),
        url=build_screen_url("problems", **arm, sort="-recovered"),
        recovery=f"{format_percent(claim['value'])}%",
        control=claim["other_model"],
        control_recovery=f"{format_percent(claim['other_value'])}%",
        difference=format_difference(claim),
        verdict=claim["verdict"],
        estimate=locate(claim["difference"]),
        interval=(locate(bounds[0]), locate(bounds[1])) if bounds else None,
    )
