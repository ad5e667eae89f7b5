"""A run's analysis tables, with the lookups that the report needs."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import polars as pl

from tts_async.config.analysis import AnalysisSettings
from tts_async.errors import InputError
from tts_async.pipeline.analysis.tables import TABLES
from tts_async.pipeline.report.formatting import format_method
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, FILE_TABLES

type Row = dict[str, Any]
# The summary quotes descriptive numbers only if this share of the finished groups is in the completed prefix.
_MIN_PREFIX_SHARE = 0.9


class ExperimentLabel(NamedTuple):
    benchmark: str
    method: str
    variant: str
    model: str


def get_label(row: Row) -> ExperimentLabel:
    return ExperimentLabel(*(row[column] for column in EXPERIMENT_COLUMNS))


def get_other_side(comparison: Row) -> Row:
    """Return a copy of `comparison` whose experiment columns name the experiment it is compared with."""
    return comparison | {column: comparison[f"other_{column}"] for column in ("method", "variant", "model")}


class Results:
    """The analysis tables of `run`. If it has no analysis, `summary` is None and every table is empty.

    `pipeline/analysis/tables.py` documents the columns of each table.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.job = run.manifest.job
        self.simulated = run.manifest.simulated
        self.loaded_at_ns = time.time_ns()
        self._tables: dict[str, pl.DataFrame] = {}
        self.summary: Row | None
        try:
            self.summary = run.result("summary").row(0, named=True)
            run.result("sample")  # An earlier release's analysis lacks this table and is treated as absent.
        except InputError:
            self.summary = None

    def get_table(self, name: str) -> pl.DataFrame:
        """Return the analysis table `name`, which is read once. It is empty if the run has no analysis."""
        if name not in self._tables:
            self._tables[name] = self.run.result(name) if self.summary else pl.DataFrame(schema=TABLES[name])
        return self._tables[name]

    @contextmanager
    def scan_table(self, name: str) -> Iterator[pl.LazyFrame]:
        """Yield a lazy scan of the table `name`. Use this for tables whose size grows with the run.

        The file is held open, so the scan stays valid if a stage replaces it.
        """
        is_run_table = name in FILE_TABLES  # Such as `problems`. The others are results of the analysis.
        path = (self.run.directory if is_run_table else self.run.analysis_directory) / f"{name}.parquet"
        if self.summary and path.exists():
            with path.open("rb") as file:
                yield pl.scan_parquet(file)
        else:
            yield (self.run.open_table(name).read() if is_run_table else self.get_table(name)).lazy()

    def get_rows(self, table_name: str, **column_values: object) -> list[Row]:
        """Return the rows of a table that have the given `column_values`.

        Rows that belong to an experiment get its `title` and are sorted in the order of `experiments`.
        """
        rows = [row for row in self.get_table(table_name).to_dicts() if column_values.items() <= row.items()]
        if "variant" in TABLES[table_name]:
            indices = {label: index for index, label in enumerate(self.experiments)}
            rows = [row | {"title": self.format_title(row)} for row in rows]
            rows.sort(key=lambda row: indices.get(get_label(row), 0))
        return rows

    def get_experiment_rows(self, experiment: Row, table_name: str, **column_values: object) -> list[Row]:
        """Return the rows of a table that belong to `experiment` and have the given `column_values`."""
        table = self.get_table(table_name)
        return table.filter(**get_label(experiment)._asdict(), **column_values).to_dicts()

    def get_metric(self, experiment: Row, name: str) -> Row | None:
        """Return the row of the `metrics` table for `experiment` and the metric `name`, if there is one."""
        return self._metrics.get((get_label(experiment), name))

    def is_score_only(self, experiment: Row) -> bool:
        """Return whether `experiment` has scores but no verdicts, so that it needs no final answers."""
        return bool(self.get_metric(experiment, "best_score") and not self.get_metric(experiment, "coverage"))

    def collect_metric(self, name: str) -> list[Row]:
        """Return the row of the metric `name` for every experiment that has one."""
        return [row for experiment in self.experiments.values() if (row := self.get_metric(experiment, name))]

    def get_curve(self, experiment: Row, name: str) -> pl.DataFrame | None:
        """Return the points of the curve `name` of `experiment`, sorted by x, or None if it has none."""
        return self._curves.get((*get_label(experiment), name))

    def sort_labels(self, labels: Iterable[ExperimentLabel]) -> list[ExperimentLabel]:
        """Return the distinct `labels`, sorted by benchmark, method, variant and model setting.

        Values are ordered by their first appearance in the job. Those that it lacks follow alphabetically.
        """
        distinct_labels = sorted(set(labels))
        all_labels = [*(experiment.label for experiment in self.job.experiments), *distinct_labels]
        # For each part of a label, its distinct values in display order.
        value_orders = [list(dict.fromkeys(values)) for values in zip(*all_labels, strict=True)]

        def rank_label(label: ExperimentLabel) -> list[int]:
            return [order.index(value) for order, value in zip(value_orders, label, strict=True)]

        return sorted(distinct_labels, key=rank_label)

    def format_short_method(self, row: Row) -> str:
        """Return the method's display name, with its variant only if the run has several of that method."""
        has_several_variants = len(self._variants_by_method.get(row["method"], ())) > 1
        return format_method(row if has_several_variants else row | {"variant": ""})

    def format_title(self, row: Row) -> str:
        """Return the experiment's display name, with its benchmark only if the run has several."""
        title = f"{self.format_short_method(row)} with {row['model']}"
        return f"{title} on {row['benchmark']}" if len(self.benchmarks) > 1 else title

    @cached_property
    def experiments(self) -> dict[ExperimentLabel, Row]:
        """The rows of the `experiments` table by label, in display order."""
        rows = {get_label(row): row for row in self.get_table("experiments").to_dicts()}
        return {label: rows[label] for label in self.sort_labels(rows)}

    @cached_property
    def sequential_experiments(self) -> list[Row]:
        """The experiments that are searched for attractors: sequential ones with no stopping rule."""
        # `rule` names the attractor rule, which only a sequential experiment has.
        return [row for row in self.experiments.values() if row["rule"] and not row["stops"]]

    @cached_property
    def benchmarks(self) -> list[str]:
        return list(dict.fromkeys(label.benchmark for label in self.experiments))

    @cached_property
    def claims(self) -> dict[str, Row]:
        """The rows of the `claims` table by the name of the claim."""
        return {row["claim"]: row for row in self.get_table("claims").to_dicts()}

    @cached_property
    def prefix_share(self) -> float:
        """The share of the finished groups that are in the completed prefix, or 1 if none has finished."""
        sample, experiments = self.get_table("sample"), self.experiments.values()
        finished_group_count = sum(row["finished"] for row in experiments)
        if sample["in_prefix"].all() or not finished_group_count:
            return 1
        prefix_lengths = Counter(sample.filter("in_prefix")["benchmark"])
        prefix_group_count = sum(min(row["groups"], prefix_lengths[row["benchmark"]]) for row in experiments)
        return min(1, float(prefix_group_count / finished_group_count))

    @property
    def favors_fast_problems(self) -> bool:
        """Whether enough finished groups are outside the completed prefix to bias the descriptive tables."""
        return self.prefix_share < _MIN_PREFIX_SHARE

    @cached_property
    def settings(self) -> AnalysisSettings:
        """The settings that produced these results. The run's current job may have different ones."""
        if not self.summary:
            return self.job.analysis
        return AnalysisSettings.model_validate_json(self.summary["settings"])

    @cached_property
    def stored_answer_count(self) -> int:
        return self.run.open_table("answers").count_rows()

    @cached_property
    def has_only_scores(self) -> bool:
        """Whether the run has scores, and no verdicts from which to compute accuracy or coverage."""
        return bool(self.collect_metric("no_score_rate") and not self.collect_metric("coverage"))

    @cached_property
    def main_mix(self) -> str | None:
        """The mix with the most experiments. On a tie, a mix that is not annealed is preferred."""
        counts = Counter(label.model for label in self.experiments if label.model in self.job.mixes)
        return max(counts, key=lambda name: (counts[name], not self.job.mixes[name].anneal), default=None)

    @cached_property
    def _variants_by_method(self) -> dict[str, set[str]]:
        variants = defaultdict(set)
        for label in self.experiments:
            variants[label.method].add(label.variant)
        return variants

    @cached_property
    def _metrics(self) -> dict[tuple[ExperimentLabel, str], Row]:
        return {(get_label(row), row["metric"]): row for row in self.get_rows("metrics")}

    @cached_property
    def _curves(self) -> dict[tuple[Any, ...], pl.DataFrame]:
        return self.get_table("curves").sort("x").partition_by(*EXPERIMENT_COLUMNS, "curve", as_dict=True)
