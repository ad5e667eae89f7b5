"""The `Claim` type, the evidence that a claim selects from, and the rows of the `claims` table."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Literal

from tts_async.config.job import Job
from tts_async.pipeline.analysis.inference.comparisons import Comparison, pool_differences
from tts_async.pipeline.analysis.inference.estimates import Row
from tts_async.pipeline.analysis.inference.intervals import Correction
from tts_async.pipeline.analysis.metrics.metric import Metric
from tts_async.store.schemas import EXPERIMENT_COLUMNS

type Pool = list[Comparison]
# A test has a corrected interval and a verdict. A proportion has only a corrected interval. A description has
# an uncorrected interval, and does not count towards the correction.
type ClaimRole = Literal["test", "proportion", "description"]


@dataclass(frozen=True)
class Evidence:
    """A run's job, and all its comparisons over the completed prefix of its problems."""

    job: Job
    comparisons: Pool

    def select_pool(self, kind: str, metric: Metric | str, matched: str | None = "attempts") -> Pool:
        """Return the comparisons of `kind` on `metric`.

        `matched` is the unit in which both sides must have spent the same, or None to accept any unit.
        """
        name = metric if isinstance(metric, str) else metric.name
        return [
            item
            for item in self.comparisons
            if item.kind == kind
            and item.difference.metric == name
            and matched in (None, item.difference.matched)
        ]

    def is_mix(self, comparison: Comparison) -> bool:
        """Return whether the first side of `comparison` uses a mix of models."""
        return comparison.this["model"] in self.job.mixes


type PoolSelector = Callable[[Evidence], Pool]
type _RowKey = tuple[Claim | None, tuple[str, ...]]  # A claim and a configuration.


@dataclass(frozen=True, eq=False)
class Claim:
    """The mean of the comparisons that `select_pool` returns. They must depend on the design only."""

    name: str
    select_pool: PoolSelector
    title: str
    role: ClaimRole
    # It gets a verdict only in the direction in which this claim has one. It then reuses that claim's share
    # of the error rate (a fixed-sequence test), so at most one claim may require each claim. Both
    # must agree in `is_per_configuration`.
    requires: Claim | None
    is_one_sided: bool  # Its verdict is never "lower".
    is_percentage: bool  # Its values are shares, which the report multiplies by 100.
    # Of the run's claims, the one with the highest positive priority is its main comparison.
    priority: int
    # It has one row per method, variant and model setting. The rows divide its share of the error rate.
    is_per_configuration: bool
    # It is tested last, with its own share of the error rate and those of the rows that got a verdict of
    # "higher" or "lower" and have no dependant (a fallback procedure). At most one claim may set this.
    inherits_shares: bool


def claim(
    title: str,
    *,
    role: ClaimRole = "test",
    requires: Claim | None = None,
    is_one_sided: bool = False,
    is_percentage: bool = True,
    priority: int = 0,
    is_per_configuration: bool = False,
    inherits_shares: bool = False,
) -> Callable[[PoolSelector], Claim]:
    """Declare a claim named after the decorated function. `Claim` describes the parameters.

    The function returns the comparisons to pool, or [] if the claim does not apply to the run.
    """
    return lambda function: Claim(
        name=function.__name__,
        select_pool=function,
        title=title,
        role=role,
        requires=requires,
        is_one_sided=is_one_sided,
        is_percentage=is_percentage,
        priority=priority,
        is_per_configuration=is_per_configuration,
        inherits_shares=inherits_shares,
    )


def get_configuration(experiment: Row) -> tuple[str, ...]:
    """Return the method, variant and model setting of `experiment`."""
    return tuple(experiment[column] for column in EXPERIMENT_COLUMNS[1:])


def build_claim_rows(claims: Collection[Claim], evidence: Evidence, *, is_interim: bool) -> list[Row]:
    """Return the rows of the `claims` table. `is_interim` says that the run has unfinished problems."""
    pools = {item: pool for item in claims if (pool := item.select_pool(evidence))}
    # A description is not corrected, and a claim that requires another reuses that one's share.
    claim_count = max(1, sum(item.role != "description" and not item.requires for item in pools))
    tester = _ClaimTester(Correction.for_run(claim_count, is_interim=is_interim))
    test_order = sorted(pools, key=attrgetter("inherits_shares"))
    rows_by_claim = {item: tester.test_claim(item, pools[item]) for item in test_order}
    run_columns = {"among": claim_count, "interim": is_interim}
    return [row | run_columns for item in pools for row in rows_by_claim[item]]


class _ClaimTester:
    """Tests a run's claims one after another, and passes their shares of the error rate on to later ones."""

    def __init__(self, correction: Correction) -> None:
        """`correction` has the share of one claim that neither requires nor inherits from another."""
        self._correction = correction
        self._verdicts: dict[_RowKey, str | None] = {}
        self._shares: dict[_RowKey, float] = {}
        self._inheritable_shares: dict[_RowKey, float] = {}  # Those of decided rows that have no dependant.

    def test_claim(self, item: Claim, pool: Pool) -> list[Row]:
        """Return the rows of `item` over `pool`. The claim that it requires must have been tested before."""
        parts = _split_by_configuration(pool) if item.is_per_configuration else {(): pool}
        claim_share = self._correction.share
        if item.inherits_shares:
            claim_share += sum(self._inheritable_shares.values())
        rows = []
        for configuration, part in parts.items():
            key, required_key = (item, configuration), (item.requires, configuration)
            # A row reuses the share of the row that it requires, even if other rows have no dependant.
            share = self._shares.get(required_key, claim_share / len(parts))
            self._inheritable_shares.pop(required_key, None)
            correction = replace(self._correction, share=share)
            row = _build_claim_row(item, part, correction, self._verdicts.get(required_key))
            self._shares[key], self._verdicts[key] = share, row["verdict"]
            if row["verdict"] in ("higher", "lower"):
                self._inheritable_shares[key] = share
            rows.append(row)
        return rows


def _split_by_configuration(pool: Pool) -> dict[tuple[str, ...], Pool]:
    parts: dict[tuple[str, ...], Pool] = defaultdict(list)
    for comparison in pool:
        parts[get_configuration(comparison.this)].append(comparison)
    return parts


def _build_claim_row(item: Claim, pool: Pool, correction: Correction, required_verdict: str | None) -> Row:
    """Return the row of `item` over `pool`. `required_verdict` is that of the claim that it requires."""
    mean = pool_differences([comparison.difference for comparison in pool])
    if item.role == "description":
        row = mean.to_row()
    else:
        row = mean.to_row(correction, is_proportion=item.role == "proportion")
    if item.is_one_sided and row["verdict"] == "lower":
        row["verdict"] = "within_noise"
    # The required claim must be decided, and this one must not be decided in the other direction.
    is_supported = required_verdict in ("higher", "lower") and row["verdict"] in (
        required_verdict,
        "within_noise",
    )
    if item.role != "test" or (item.requires and not is_supported):
        row |= {"p": None, "verdict": None}
    opposite_count = sum(part.difference.effect.value * mean.effect.value < 0 for part in pool)
    return row | _describe_pool(pool) | {"claim": item.name, "opposite": opposite_count}


def _describe_pool(pool: Pool) -> Row:
    """Return the size of `pool`, its model settings, and the label columns that have one value in it."""
    row: Row = {"experiments": len(pool)}
    experiments_by_prefix = {"": [item.this for item in pool], "other_": [item.other for item in pool]}
    for prefix, experiments in experiments_by_prefix.items():
        row[f"{prefix}models"] = list(dict.fromkeys(experiment["model"] for experiment in experiments))
        for column in EXPERIMENT_COLUMNS:
            if len({experiment[column] for experiment in experiments}) == 1:
                row[prefix + column] = experiments[0][column]
    return row
