"""The `Metric` type and its decorators. A metric maps one group to a numerator and a denominator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tts_async.config.analysis import AnalysisSettings
from tts_async.pipeline.analysis.group import Group, Vectors
from tts_async.pipeline.analysis.search.group_search import SearchResult


@dataclass(frozen=True, eq=False)  # Hashed by identity, so that metrics can cache shared computations.
class GroupData:
    """The input of a metric function."""

    group: Group
    # The independent samples for the same problem and model setting.
    control: Group | None
    search: SearchResult
    settings: AnalysisSettings
    # The rows to which `answers.vector` refers.
    vectors: Vectors = field(default_factory=lambda: np.zeros((0, 0), np.float32))


class MissingData(NamedTuple):
    """How a tally would change if its missing data were known."""

    denominator_increase: float = 0
    min_numerator_increase: float = 0
    max_numerator_increase: float = 0


class Tally(NamedTuple):
    """One group's numerators and denominators at x = start, start + 1, and so on."""

    numerator: NDArray[Any]
    denominator: NDArray[Any]
    start: int = 0
    missing: tuple[float, float, float] = MissingData()


type Count = float | np.integer


def make_tally(
    numerator: Count, denominator: Count, missing: tuple[float, float, float] = (0, 0, 0)
) -> Tally:
    """Return a tally with a single point. `missing` has the fields of `MissingData`."""
    return Tally(np.array([numerator]), np.array([denominator]), missing=missing)


type TallyFunction = Callable[[GroupData], Tally | None]
# A proportion is between 0 and 1. An excess over chance can be negative. A mean can have any value and
# scale. An auxiliary metric is not reported and only serves as an input to other estimates.
type MetricKind = Literal["proportion", "excess", "mean", "curve", "auxiliary"]


@dataclass(frozen=True, eq=False)
class Metric:
    """A statistic whose value is the sum of the groups' numerators over the sum of their denominators."""

    name: str
    compute_tally: TallyFunction
    kind: MetricKind
    title: str = ""
    table: str | None = None  # The report table that has a column for it.
    paired: bool = False  # Whether pairs of experiments are compared on it.
    x_label: str = ""  # The x axis of a curve.
    cumulative: bool = False  # Whether a group counts at every x, keeping its last value after it ends.


def metric(
    title: str, table: str, *, kind: MetricKind = "proportion", paired: bool = False
) -> Callable[[TallyFunction], Metric]:
    """Declare a metric named after the decorated function, which returns None if a group has no data."""
    return lambda function: Metric(function.__name__, function, kind, title=title, table=table, paired=paired)


def curve(title: str, x_label: str, *, cumulative: bool = False) -> Callable[[TallyFunction], Metric]:
    """Declare a metric whose tally has one point per value of x."""
    return lambda function: Metric(
        function.__name__, function, "curve", title, x_label=x_label, cumulative=cumulative
    )


def auxiliary(function: TallyFunction) -> Metric:
    """Declare a metric that is stored in `tallies` but not reported."""
    return Metric(function.__name__, function, "auxiliary")
