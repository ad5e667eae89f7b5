"""Builds the tables of estimates: those of single experiments, those of pairs, and the claims."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial

import numpy as np
import polars as pl

from tts_async.config.job import Job
from tts_async.pipeline.analysis.claims import CLAIMS
from tts_async.pipeline.analysis.claims.claim import Evidence, build_claim_rows, get_configuration
from tts_async.pipeline.analysis.forks.effects import ForkEffects
from tts_async.pipeline.analysis.group import Bools
from tts_async.pipeline.analysis.inference import best_value, scores
from tts_async.pipeline.analysis.inference.comparisons import (
    Comparison,
    Difference,
    classify_pair,
    compare_with_controls,
    list_single_estimates,
    withhold_unconfirmed_verdict,
)
from tts_async.pipeline.analysis.inference.estimates import (
    ExperimentTallies,
    Row,
    TallyMatrix,
    estimate_curves,
    estimate_metrics,
    estimate_proportions,
    estimate_stability,
    get_label_columns,
    get_label_tuple,
)
from tts_async.pipeline.analysis.inference.intervals import Bootstrap, BootstrapDraws, Effect, average_draws
from tts_async.pipeline.analysis.inference.sample import compute_guess_coverage
from tts_async.pipeline.analysis.inference.switches import list_switch_effects
from tts_async.pipeline.analysis.metrics import attractors, outcomes
from tts_async.pipeline.analysis.tables import TABLES

# Maps a `by` column and one of its values to a mask of the benchmark's problems that have that value.
type Breakdown = Mapping[tuple[str, str], Bools]
_PER_BENCHMARK_TABLES = (
    *("metrics", "metrics_by", "curves", "stability"),
    *("comparisons", "comparisons_by", "solved", "budgets"),
)
# The names of the paper's mean differences, by kind of comparison and metric.
_AVERAGE_NAMES = {
    ("mix_vs_primary", attractors.hit_by_4.name): "hit_by_4_mix_vs_primary",
    ("mix_vs_primary", attractors.hit_by_4_excess.name): "hit_by_4_excess_mix_vs_primary",
    ("mix_vs_primary", outcomes.coverage.name): "coverage_mix_vs_primary",
    ("mix_vs_primary", outcomes.accuracy.name): "accuracy_mix_vs_primary",
    ("sequential_vs_parallel", outcomes.coverage.name): "coverage_mix_vs_parallel",
}
# The tallies of about this many groups are cached. Others are read from disk again when needed.
_MAX_CACHED_GROUPS = 8000


class _Benchmark:
    """One benchmark's problems, with a cache of its experiments' tallies."""

    def __init__(
        self,
        experiments: list[Row],
        problems: pl.DataFrame,
        breakdown: Breakdown,
        read_tallies: Callable[[int], pl.DataFrame],
    ) -> None:
        self.problems, self.breakdown = problems, breakdown
        self.problem_names: list[str] = problems["problem"].to_list()
        self.is_complete = problems["in_prefix"].all()
        cluster_ids = problems["cluster"].to_numpy()
        self.bootstrap = Bootstrap(experiments[0]["benchmark"], cluster_ids)
        experiments_by_index = {experiment["experiment_index"]: experiment for experiment in experiments}

        # One pair needs four entries: each side's tallies, for all problems and for the completed prefix.
        @lru_cache(max(4, _MAX_CACHED_GROUPS // problems.height))
        def load(index: int, *, prefix_only: bool) -> ExperimentTallies:
            tallies = read_tallies(index).filter("in_prefix") if prefix_only else read_tallies(index)
            return ExperimentTallies(experiments_by_index[index], tallies, cluster_ids)

        self._load = load

    def load_tallies(self, experiment: Row) -> ExperimentTallies:
        """Return the tallies of `experiment` on all problems."""
        return self._load(experiment["experiment_index"], prefix_only=False)

    def load_prefix_tallies(self, experiment: Row) -> ExperimentTallies:
        """Return the tallies of `experiment` on the problems in the completed prefix."""
        return self._load(experiment["experiment_index"], prefix_only=not self.is_complete)


class EstimateTableBuilder:
    """Accumulates the rows of the estimate tables, one benchmark at a time."""

    def __init__(
        self,
        job: Job,
        experiments: list[Row],
        read_tallies: Callable[[int], pl.DataFrame],
        *,
        is_interim: bool,
    ) -> None:
        """`read_tallies` returns the tallies of the experiment with a given `experiment_index`.

        `is_interim` says that some problem of the run is outside the completed prefix.
        """
        self._job, self._read_tallies, self._is_interim = job, read_tallies, is_interim
        self._planted_labels = {item.label for item in job.experiments if item.initial_answer}
        self._cost_unit = best_value.choose_cost_unit(experiments)
        self._rows: dict[str, list[Row]] = defaultdict(list)
        self._draws_by_metric: dict[str, list[BootstrapDraws]] = defaultdict(list)
        self._comparisons: list[Comparison] = []
        # The claims and the budgets use only the completed prefix of the problems.
        self._prefix_comparisons: list[Comparison] = []
        self._budget_accuracies: best_value.BudgetAccuracies = defaultdict(dict)

    def add_benchmark(self, experiments: list[Row], problems: pl.DataFrame, breakdown: Breakdown) -> None:
        """Add the rows for one benchmark's `experiments`, for their pairs, and for their common budget.

        `problems` has the benchmark's rows from `build_sample_table`.
        """
        benchmark = _Benchmark(experiments, problems, breakdown, self._read_tallies)
        costs = []
        for index, this in enumerate(experiments):
            self._add_experiment(benchmark.load_tallies(this), benchmark)
            prefix = benchmark.load_prefix_tallies(this)
            self._prefix_comparisons += list_single_estimates(prefix)
            self._prefix_comparisons += scores.list_plateau_estimates(prefix)
            self._prefix_comparisons += list_switch_effects(prefix, len(self._job.get_members(this["model"])))
            if cost := best_value.compute_trajectory_cost(prefix, self._cost_unit):
                costs.append(cost)
            for other_index, other in enumerate(experiments):
                if other_index < index and scores.has_scores(prefix):
                    other_prefix = benchmark.load_prefix_tallies(other)
                    self._prefix_comparisons += scores.compare_best_scores_pairwise(prefix, other_prefix)
                if kind := classify_pair(this, other, self._job):
                    self._add_pair(kind, this, other, benchmark)
        if budget := best_value.choose_common_budget(costs):
            for experiment in experiments:
                self._add_budget_accuracy(
                    benchmark.load_prefix_tallies(experiment), budget, benchmark.bootstrap
                )

    def build_tables(self, forks: ForkEffects) -> dict[str, pl.DataFrame]:
        """Return the estimate tables by name, for the benchmarks added so far and the run's `forks`."""
        rows = {name: self._rows[name] for name in _PER_BENCHMARK_TABLES}
        rows["averages"] = sorted(self._compute_averages(), key=lambda row: row["average"])
        leader = best_value.find_best_value(self._budget_accuracies, self._cost_unit)
        rows |= {"metrics": rows["metrics"] + forks.metric_rows, "forks": forks.fork_rows}
        comparisons = [
            item
            for item in self._prefix_comparisons
            if not (self._is_planted(item.this) or self._is_planted(item.other))
        ]
        evidence = Evidence(self._job, comparisons + forks.comparisons + ([leader] if leader else []))
        rows["claims"] = build_claim_rows(CLAIMS.values(), evidence, is_interim=self._is_interim)
        return {name: pl.DataFrame(table_rows, TABLES[name]) for name, table_rows in rows.items()}

    def _is_planted(self, experiment: Row) -> bool:
        """Return whether `experiment` has an `initial_answer`, so that only the claims on arms may use it."""
        return get_label_tuple(experiment) in self._planted_labels

    def _add_experiment(self, tallies: ExperimentTallies, benchmark: _Benchmark) -> None:
        """Add one experiment's rows, and record its inputs to the `averages` table."""
        label, bootstrap = get_label_columns(tallies.row), benchmark.bootstrap
        all_problems = np.ones(len(tallies.problem_ids), np.bool_)
        self._add_rows("metrics", label, estimate_metrics(tallies, bootstrap, all_problems))
        for (column, level), problem_mask in benchmark.breakdown.items():
            rows = estimate_metrics(tallies, bootstrap, problem_mask)
            self._add_rows("metrics_by", label | {"by": column, "level": level}, rows)
        self._add_rows("curves", label, estimate_curves(tallies, bootstrap))
        self._add_rows("curves", label, scores.estimate_score_curves(tallies, bootstrap))
        self._add_rows("stability", label, estimate_stability(tallies, bootstrap, self._job.analysis))
        for kind, difference in compare_with_controls(tallies):
            pair_columns = _get_pair_columns(kind, tallies.row, tallies.row)
            self._add_rows("comparisons", pair_columns, [difference.to_row()])
        # The paper's means of these two metrics are over single models.
        for metric in (attractors.hit_by_4, attractors.different_correctness):
            if label["model"] not in self._job.mixes and (matrix := tallies[metric]).has_data.any():
                draws = bootstrap.draw_proportion(matrix.numerator, matrix.denominator)
                self._draws_by_metric[metric.name].append(draws)

    def _add_pair(self, kind: str, this: Row, other: Row, benchmark: _Benchmark) -> None:
        """Add the rows that compare `this` with `other`, and record the inputs to `averages` and `claims`."""
        pair = scores.ScoredPair(benchmark.load_tallies(this), benchmark.load_tallies(other))
        label, differences = _get_pair_columns(kind, this, other), list(pair.compare_at_equal_cost())
        self._comparisons += (Comparison(kind, this, other, difference) for difference in differences)
        self._add_rows("comparisons", label, _build_comparison_rows(differences))
        self._add_rows("solved", label, pair.count_solved(benchmark.problem_names))
        for (column, level), problem_mask in benchmark.breakdown.items():
            rows = _build_comparison_rows(pair.compare_at_equal_cost(problem_mask))
            self._add_rows("comparisons_by", label | {"by": column, "level": level}, rows)

        if not benchmark.is_complete:  # The claims use only the completed prefix.
            pair = scores.ScoredPair(
                benchmark.load_prefix_tallies(this), benchmark.load_prefix_tallies(other)
            )
            differences = list(pair.compare_at_equal_cost())
        self._prefix_comparisons += (Comparison(kind, this, other, difference) for difference in differences)
        # A single model's independent samples show what a mix would cover by merely restarting and guessing.
        mixes = self._job.mixes
        if other["independent"] and this["model"] in mixes and other["model"] not in mixes:
            difference = pair.compare_with_guessing(partial(compute_guess_coverage, benchmark.problems))
            if difference:
                self._prefix_comparisons.append(Comparison("mix_vs_chance", this, other, difference))

    def _add_budget_accuracy(self, tallies: ExperimentTallies, budget: float, bootstrap: Bootstrap) -> None:
        """Add the experiment's row of the `budgets` table, unless it has no output within `budget`."""
        experiment = tallies.row
        if self._is_planted(experiment):
            return
        if result := best_value.compute_budget_accuracy(tallies, self._cost_unit, budget):
            accuracy = result.accuracy
            self._budget_accuracies[get_configuration(experiment)][experiment["benchmark"]] = accuracy
            matrix = TallyMatrix.from_arrays(accuracy.numerator, accuracy.denominator)
            budget_columns = {"matched": self._cost_unit, "at": budget, "spent": result.spent}
            rows = estimate_proportions(matrix, bootstrap)
            self._add_rows("budgets", get_label_columns(experiment) | budget_columns, rows)

    def _compute_averages(self) -> Iterator[Row]:
        """Yield the rows of the `averages` table: first the mean proportions, then the mean differences."""
        for name, draws in self._draws_by_metric.items():
            mean = average_draws(draws)
            (value,), ((low,), (high,)) = mean.value, mean.compute_interval()
            yield {"average": name, "value": value, "low": low, "high": high, "experiments": len(draws)}
        for name, effects in self._collect_averaged_effects().items():
            effect = Effect.from_mean(effects, weights=[1] * len(effects))
            value, (low, high) = effect.value, effect.compute_interval()
            yield {"average": name, "value": value, "low": low, "high": high, "experiments": len(effects)}

    def _collect_averaged_effects(self) -> dict[str, list[Effect]]:
        """Return the differences that the paper averages, by the name of their mean.

        Each is a sequential mix minus its primary model, or minus independent samples of the same mix.
        """
        effects: dict[str, list[Effect]] = defaultdict(list)
        for comparison in self._comparisons:
            this, difference = comparison.this, comparison.difference
            name = _AVERAGE_NAMES.get((comparison.kind, difference.metric))
            is_sequential_mix = this["rule"] and this["model"] in self._job.mixes
            is_paper_pair = comparison.kind == "mix_vs_primary" or this["model"] == comparison.other["model"]
            if name and is_sequential_mix and is_paper_pair and difference.matched == "attempts":
                effects[name].append(difference.effect)
        return effects

    def _add_rows(self, table_name: str, shared_columns: Row, rows: Iterable[Row]) -> None:
        self._rows[table_name] += (shared_columns | row for row in rows)


def build_agreement_table(audit: pl.DataFrame, group_columns: list[str]) -> pl.DataFrame:
    """Estimate how often the two judges agree, with one row per value of `group_columns`.

    `audit` has one row per audited answer, with both verdicts and its benchmark, method and problem.
    """
    first, second = pl.col("correct"), pl.col("audit_correct")
    by_problem = (
        audit.drop_nulls()
        .group_by(*group_columns, "problem")
        .agg(
            count=(first == second).sum(),
            n=pl.len(),
            only_first_correct=(first & ~second).sum(),
            only_second_correct=(second & ~first).sum(),
        )
    )
    rows: list[Row] = []
    for problems in by_problem.sort(*group_columns, "problem").partition_by(group_columns):
        disagreement_counts = pl.sum("only_first_correct", "only_second_correct")
        columns = problems.select(pl.first(*group_columns), disagreement_counts).row(0, named=True)
        counts = problems.select("count", "n").cast(pl.Float64)
        agreement = TallyMatrix.from_arrays(counts["count"].to_numpy(), counts["n"].to_numpy())
        bootstrap = Bootstrap(columns["benchmark"], np.arange(problems.height))
        rows += (columns | row for row in estimate_proportions(agreement, bootstrap))
    return pl.DataFrame(rows, TABLES["judges_by_method"])


def _build_comparison_rows(differences: Iterable[Difference]) -> list[Row]:
    return withhold_unconfirmed_verdict([difference.to_row() for difference in differences])


def _get_pair_columns(kind: str, this: Row, other: Row) -> Row:
    """Return the columns that identify a comparison of `kind` between two experiments of one benchmark."""
    other_columns = {f"other_{column}": other[column] for column in ("method", "variant", "model")}
    return get_label_columns(this) | other_columns | {"kind": kind}
