"""Reading a run directory. This is safe at any time, even while another process writes to it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from hashlib import file_digest
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, cast

import polars as pl
import pyarrow as pa

from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.store import layout
from tts_async.store.manifest import parse_manifest, read_raw_manifest
from tts_async.store.migration import Migration
from tts_async.store.schemas import (
    APPEND_TABLES,
    FILE_TABLES,
    PAID_TABLES,
    POSITION_COLUMNS,
    TRAJECTORY_COLUMNS,
)
from tts_async.store.snapshot import Snapshot, create_empty_frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The directory of retired rows, and the stage under which their calls are reported.
RETIRED = "retired"
# Whether a stored row is requested by the plan. The row must be joined with its trajectory's plan row.
IN_PLAN = (pl.col("step") <= pl.col("states")) & (pl.col("slot") < pl.col("population")).fill_null(True)
# One column that identifies a row's trajectory, for joins in memory. It is not stable enough to be stored.
TRAJECTORY_HASH = pl.struct(TRAJECTORY_COLUMNS).hash().alias("trajectory")


class Run:
    """A stored run: its manifest, tables and analysis results. Reading it never executes custom code."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        raw_manifest = read_raw_manifest(directory)
        self._migration = Migration.detect(directory, raw_manifest)
        self.manifest = parse_manifest(
            self._migration.upgraded_manifest if self._migration else raw_manifest, directory
        )
        self._pinned_tables: dict[str, Snapshot] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    def _repr_html_(self) -> str:
        """Return the findings, which Jupyter displays."""
        # The report is a higher layer, and is imported only when a user asks for it.
        return str(import_module("tts_async.pipeline.report.notebook").render_run(self))

    def plot_curves(
        self, name: str, experiments: str | Sequence[str] | None = None, ax: Axes | None = None
    ) -> Figure:
        """Draw the curve `name` of `experiments` on one axis, `ax` or a new one, and return its figure.

        An experiment is selected by its method, variant, model setting or benchmark, or several joined by /.
        """
        curves = import_module("tts_async.pipeline.report.figures.curves")
        return cast("Figure", curves.plot_curves(self, name, experiments, ax))

    def evaluate_mix(self, sample_counts: Mapping[str, int]) -> pl.DataFrame:
        """Return the coverage and vote accuracy of `sample_counts` stored samples of each model."""
        mixes = import_module("tts_async.pipeline.analysis.inference.sample_mixes")
        return cast("pl.DataFrame", mixes.evaluate_mix(self, sample_counts))

    def answers(self) -> pl.LazyFrame:
        """Return one row per answer. The grade columns are null until the answer is graded."""
        grades = self.open_table("grades").scan().drop("basis", "grader")
        graded_answers = self.open_table("answers").scan().join(grades, on="key", how="left")
        # The `given_` columns contain the grades that were imported with an answer.
        return graded_answers.with_columns(
            correct=pl.coalesce("correct", "given_correct"),
            grade_score=pl.coalesce("given_score", "grade_score", pl.col("given_correct").cast(pl.Float64)),
        )

    def calls(self) -> pl.LazyFrame:
        """Return one row per paid call, of every stage."""
        return self.open_table("calls").scan()

    def failures(self) -> pl.DataFrame:
        """Return the latest failure of each call that has neither a response nor a stored answer."""
        failures = (
            self.open_table("failures").scan().unique("key", keep="last", maintain_order=True).collect()
        )
        if failures.is_empty():
            return failures
        completed_calls = self.open_table("calls").fetch_rows(failures["key"].to_list(), ["key"])
        failures = failures.join(completed_calls, on="key", how="anti", maintain_order="left")
        if failures["step"].is_not_null().any():  # Only a generation call has a position.
            for answers in self.open_table("answers").iter_batches(POSITION_COLUMNS):
                failures = failures.join(answers, on=POSITION_COLUMNS, how="anti", maintain_order="left")
        return failures

    def metrics(self) -> pl.DataFrame:
        """Return one row per experiment and metric, with its confidence interval and denominator."""
        return self.result("metrics")

    def result(self, name: str) -> pl.DataFrame:
        """Return the analysis table `name`. Raises InputError if it is missing or outdated."""
        path = self.analysis_directory / f"{name}.parquet"
        if not path.exists():
            raise InputError(f"{self.directory} has no {name} yet. Run: tts-async analyze {self.directory}")
        if self.get_outdated_marker_path("analyze").exists():
            raise InputError(
                f"{self.directory} has changed since its analysis. Run: tts-async analyze {self.directory}"
            )
        with translate_corruption_errors(self.directory):
            return pl.read_parquet(path.read_bytes())

    def read_problems(self) -> dict[tuple[str, str], Problem]:
        """Return the stored problems, keyed by benchmark and problem ID."""
        problems = map(Problem.from_row, self.open_table("problems").read().iter_rows(named=True))
        return {(problem.benchmark, problem.id): problem for problem in problems}

    def read_plan(self, job_name: str | None = None) -> pl.DataFrame:
        """Return one row per trajectory requested by `job_name` (default: any job), at its largest size.

        If a trajectory stopped early, `ended` is true and `states` and `answers` are its actual size.
        `asked_answers` is always the requested number of answers.
        """
        plan = self.open_table("plan").read()
        plan = plan if job_name is None else plan.filter(job=job_name)
        plan = plan.drop("job").group_by(TRAJECTORY_COLUMNS, maintain_order=True).max()
        ends = (
            self.open_table("ends").read().group_by(TRAJECTORY_COLUMNS).agg(pl.col("states", "answers").min())
        )
        return (
            plan.join(ends, on=TRAJECTORY_COLUMNS, how="left", suffix="_end", maintain_order="left")
            .with_columns(
                asked_answers="answers",
                ended=(pl.col("answers_end") < pl.col("answers")).fill_null(False),
                states=pl.min_horizontal("states", "states_end"),
                answers=pl.min_horizontal("answers", "answers_end"),
            )
            # Independent samples that stopped early have a smaller population.
            .with_columns(pl.col("population").clip(None, pl.col("answers")))
            .drop("states_end", "answers_end")
        )

    def read_planned_rows(self, table: str, plan: pl.DataFrame, columns: Sequence[str] = ()) -> pl.DataFrame:
        """Return `key`, `step`, `slot` and `columns` of the rows of `table` that `plan` requests.

        The added column `index` is the row number of each row's trajectory in `plan`.
        """
        trajectories = plan.select(*TRAJECTORY_COLUMNS, "states", "population").with_row_index()
        row_columns = ["key", "step", "slot", *columns]
        input_columns = [*TRAJECTORY_COLUMNS, *row_columns]
        # This gives the result its columns even if the table is empty.
        empty_batch = create_empty_frame(APPEND_TABLES[table]).select(input_columns)
        return pl.concat(
            batch.join(trajectories, on=TRAJECTORY_COLUMNS).filter(IN_PLAN).select("index", *row_columns)
            for batch in chain([empty_batch], self.open_table(table).iter_batches(input_columns))
        )

    def read_retired_calls(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return `columns` of each paid call that is no longer in `calls`, with `stage` set to "retired"."""
        unique_columns = PAID_TABLES["calls"]
        input_columns = list(dict.fromkeys([*unique_columns, *columns]))
        empty_batch = create_empty_frame(APPEND_TABLES["calls"]).select(input_columns)
        rows = pl.concat([empty_batch, *self.iter_retired_batches("calls", input_columns)])
        if rows.height:  # A call has two copies after a kill, or after a merge has restored it.
            live_calls = self.calls().select(unique_columns).collect(engine="streaming")
            rows = rows.unique(unique_columns).join(
                live_calls, on=unique_columns, how="anti", nulls_equal=True
            )
        return rows.with_columns(stage=pl.lit(RETIRED)).select(columns)

    def read_open_reservations(self) -> pl.DataFrame:
        """Return one row per reservation that was neither settled by a response nor refunded."""
        # Read before the calls, so that a live run's newest reservations do not appear abandoned.
        reservations = self.open_table("reservations").scan()
        settled = self.calls().select(key="reservation").drop_nulls().collect(engine="streaming")
        settled = pl.concat([settled, self.read_retired_calls(["reservation"]).select(key="reservation")])
        return (
            reservations.join(settled.lazy(), on="key", how="anti")
            .group_by("key")
            .agg(
                pl.col("usd").sum(),
                pl.col("drawn", "call_id").drop_nulls().first(),
                pl.col("confirmed").any(),
            )
            .filter(pl.col("usd") > 1e-12)  # A refunded reservation sums to 0, up to rounding error.
            .collect()
        )

    def compute_unconfirmed_usd(self) -> float:
        """Return the USD reserved for requests that are in flight or whose cost was never reported."""
        return float(self.read_open_reservations().filter(confirmed=False)["usd"].sum())

    def open_table(self, name: str) -> Snapshot:
        """Return the snapshot of table `name` that `pin_tables` or `with_snapshots` set, or a new one."""
        if name in self._pinned_tables:
            return self._pinned_tables[name]
        if self._migration:
            return self._migration.open_table(name)
        return Snapshot.from_run(self.directory, name)

    def iter_migrated_batches(
        self, table: str, columns: Sequence[str] | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` of `table` exactly as they will be after migration, including any changed keys."""
        if self._migration and self._migration.format_1 and table == "calls":
            batches = self._migration.iter_migrated_calls()
            return (rows.select(columns or pl.all()) for rows in batches)
        return self.open_table(table).iter_batches(columns)

    def iter_retired_batches(
        self, table: str, columns: Sequence[str] | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` of the rows that were retired from `table`."""
        for directory in list_retired_directories(self.directory):
            yield from Snapshot.from_run(directory, table).iter_batches(columns)

    def pin_tables(self) -> None:
        """Snapshot the paid tables now, so that later reads ignore rows that another process appends."""
        self._pinned_tables = {name: self.open_table(name) for name in PAID_TABLES}

    def with_snapshots(self, snapshots: Mapping[str, Snapshot]) -> Run:
        """Return a copy of this run that reads the tables named in `snapshots` from those snapshots."""
        run = copy(self)
        run._pinned_tables = {**self._pinned_tables, **snapshots}
        return run

    def compute_fingerprint(self, *tables: str) -> list[object]:
        """Return a value that changes when a row of `tables` does (default: any table or setting)."""
        if not tables:
            fingerprints = self.compute_fingerprint(*PAID_TABLES, "vectors", *FILE_TABLES)
            return [self.manifest.model_dump_json(), *fingerprints, self.read_retired_calls(["key"]).height]
        return [
            compute_file_digest(self.get_table_path(name)) if name in FILE_TABLES else self._sum_keys(name)
            for name in tables
        ]

    @property
    def needs_migration(self) -> bool:
        return self._migration is not None

    @property
    def report_path(self) -> Path:
        return self.directory / "report.html"

    @property
    def analysis_directory(self) -> Path:
        return self.directory / "analysis"

    def get_table_path(self, table: str) -> Path:
        """Return the path of `table`, which must be in FILE_TABLES."""
        return self.directory / f"{table}.parquet"

    def get_stage_record_path(self, stage: str) -> Path:
        return self.directory / "stages" / f"{stage}.json"

    def get_outdated_marker_path(self, stage: str) -> Path:
        """Return the path of a file that exists if the inputs of `stage` may have changed since it ran."""
        return self.get_stage_record_path(stage).with_suffix(".outdated")

    def _sum_keys(self, table: str) -> object:
        """Return the row count of `table` and the sums of its keys and checksums, which ignore row order."""
        # Only the low 32 bits are summed, so that the sums cannot overflow.
        low_bits = pl.selectors.by_name("key", "checksum", require_all=False) % 2**32
        return (
            self.open_table(table).scan().select(pl.len(), low_bits.sum()).collect(engine="streaming").row(0)
        )


def open_run(folder: str | Path) -> Run:
    """Open the run directory `folder` for reading."""
    return Run(Path(folder))


def list_retired_directories(run_directory: Path) -> list[Path]:
    """Return the directories under `retired/`, without the hidden one of an operation in progress."""
    return sorted(run_directory.glob(f"{RETIRED}/[!.]*/"))


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of the file at `path`, or None if it does not exist."""
    try:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


@contextmanager
def translate_corruption_errors(run_directory: Path) -> Iterator[None]:
    """Replace a library's read error with CorruptFileError if a file in `run_directory` is corrupt."""
    try:
        yield
    except pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, UnicodeError:
        for path in sorted([*run_directory.glob("[!.]*.parquet"), *run_directory.glob("*/[!.]*.parquet")]):
            layout.verify_file(path)
        raise
