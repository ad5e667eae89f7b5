"""Totals over a run's calls. They are read from the store once, and then updated by the client."""

from collections import defaultdict
from dataclasses import dataclass, fields

import polars as pl

from tts_async.models.types import Usage
from tts_async.store.run import Run

# The pseudo-stage that holds the billed cost of attempts without a usable response.
UNANSWERED_STAGE = "unanswered"


@dataclass(slots=True)
class UsageSums:
    """The tokens, latency and cost of a group of calls."""

    call_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    visible_tokens: int = 0  # Output tokens, excluding reasoning.
    seconds: float = 0.0
    usd: float = 0.0
    squared_seconds: float = 0.0

    def add_call(self, usage: Usage, usd: float) -> None:
        output_tokens = usage.output_tokens or 0
        self.call_count += 1
        self.input_tokens += usage.input_tokens or 0
        self.output_tokens += output_tokens
        self.visible_tokens += output_tokens - (usage.reasoning_tokens or 0)
        self.seconds += usage.latency
        self.usd += usd
        self.squared_seconds += usage.latency**2

    def add(self, other: UsageSums) -> None:
        self.call_count += other.call_count
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.visible_tokens += other.visible_tokens
        self.seconds += other.seconds
        self.usd += other.usd
        self.squared_seconds += other.squared_seconds

    def __sub__(self, other: UsageSums) -> UsageSums:
        return UsageSums(*(getattr(self, field.name) - getattr(other, field.name) for field in fields(self)))


class UsageTotals:
    """Sums over the calls that got a response, and the failures that are unresolved."""

    def __init__(self) -> None:
        # By model, and then by stage and role.
        self._sums: defaultdict[str, dict[tuple[str, str], UsageSums]] = defaultdict(
            lambda: defaultdict(UsageSums)
        )
        self.failures: dict[int, tuple[str, str]] = {}  # The cause and message, by call key.
        self.has_simulated_calls = False  # In this session.
        self.unconfirmed_usd = 0.0  # Written off by earlier runs.
        # The write-offs whose cost can be looked up: reservation key, USD, model and response id.
        self.write_offs: list[tuple[int, float, str, str]] = []

    def trim_failures(self, retained_count: int) -> None:
        """Keep only the latest `retained_count` failures, once there are more than twice as many."""
        if len(self.failures) > 2 * retained_count:
            for key in list(self.failures)[:-retained_count]:
                del self.failures[key]

    def list_models(self) -> list[str]:
        return list(self._sums)

    def get_sums(self, stage: str, model: str, role: str) -> UsageSums:
        """Return the running sums of the calls with this `stage`, `model` and `role`, to be added to."""
        return self._sums[model][stage, role]

    def sum_usage(
        self, *, stage: str | None = None, model: str | None = None, role: str | None = None
    ) -> UsageSums:
        """Return the sums over the calls of `stage`, `model` and `role`. None matches any value."""
        total = UsageSums()
        for name in self.list_models() if model is None else [model]:
            # A copy, because the progress display calls this from another thread.
            for (call_stage, call_role), sums in list(self._sums.get(name, {}).items()):
                if stage in (None, call_stage) and role in (None, call_role):
                    total.add(sums)
        return total

    def load_failures(self, run: Run) -> None:
        """Replace `failures` with those stored in `run` that no later success resolved."""
        rows = run.failures().select("key", "cause", "message").rows()
        self.failures = {key: (cause, message) for key, cause, message in rows}


def read_usage_totals(run: Run) -> UsageTotals:
    """Return the totals of all calls stored in `run`, including retired ones."""
    totals = UsageTotals()
    for row in _aggregate_calls(run).iter_rows(named=True):
        sums = totals.get_sums(row["stage"], row["drawn"], row["role"])
        sums.add(UsageSums(**{field.name: row[field.name] for field in fields(UsageSums)}))
        # Calls made before a model had a price still count against the budget.
        if (model := run.manifest.job.models.get(row["drawn"])) and (price := model.usd_per_million):
            sums.usd += price.compute_cost(row["unpriced_input"], row["unpriced_output"])
    reservations = run.read_open_reservations()
    for name, usd in reservations.filter("confirmed").group_by("drawn").agg(pl.sum("usd")).rows():
        totals.get_sums(UNANSWERED_STAGE, name, role="").usd = usd
    unconfirmed = reservations.filter(confirmed=False)
    totals.unconfirmed_usd = float(unconfirmed["usd"].sum())
    totals.write_offs = unconfirmed.drop_nulls("call_id").select("key", "usd", "drawn", "call_id").rows()
    totals.load_failures(run)
    return totals


def _aggregate_calls(run: Run) -> pl.DataFrame:
    """Return the fields of `UsageSums`, and the tokens of calls without a cost, by stage, model and role."""
    input_tokens = pl.col("input_tokens").cast(pl.Int64)
    output_tokens = pl.col("output_tokens").cast(pl.Int64)
    is_unpriced = pl.col("cost").is_null()
    group_columns = ("stage", "drawn", "role")
    columns = (*group_columns, "input_tokens", "output_tokens", "reasoning_tokens", "latency", "cost")
    calls = pl.concat([run.calls().select(columns), run.read_retired_calls(columns).lazy()])
    sums = calls.group_by(group_columns).agg(
        call_count=pl.len(),
        input_tokens=input_tokens.sum(),
        output_tokens=output_tokens.sum(),
        visible_tokens=(output_tokens - pl.col("reasoning_tokens").fill_null(0)).sum(),
        seconds=pl.col("latency").sum(),
        usd=pl.col("cost").sum(),
        squared_seconds=pl.col("latency").pow(2).sum(),
        unpriced_input=input_tokens.filter(is_unpriced).sum(),
        unpriced_output=output_tokens.filter(is_unpriced).sum(),
    )
    return sums.collect(engine="streaming")
