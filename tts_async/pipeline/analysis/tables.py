"""Schemas of the tables that `analyze` writes to `analysis/<name>.parquet` and `run.result(name)` reads.

- Every table always exists. It has no rows if the run has no data for it.
- `summary` is written last. If it is missing, the other tables may come from different analyses.
- Proportions range from 0 to 1, and `low` and `high` are the bounds of a 95% interval over problems.
- A metric with no data has no row; it is never stored as 0.

docs/analysis.md defines the metrics.
"""

import polars as pl

from tts_async.store import schemas

type _Schema = dict[str, pl.DataType]

_STRING, _INT, _FLOAT, _BOOL = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()
_INDEX = pl.Int32()
_EXPERIMENT: _Schema = dict.fromkeys(schemas.EXPERIMENT_COLUMNS, _STRING)
_GROUP: _Schema = dict.fromkeys(schemas.GROUP_COLUMNS, _STRING)
_ESTIMATE: _Schema = {
    "value": _FLOAT,  # count / n
    "low": _FLOAT,
    "high": _FLOAT,
    "count": _FLOAT,  # Fractional if it is an expected value.
    "n": _INT,
    "problems": _INT,  # The number of problems that contribute to n. A cluster counts once.
}
# The experiment columns identify one side, and `other_*` the other side on the same benchmark. `kind` is:
#   mix_vs_primary           a mix against its primary model, with the same method (including parallel)
#   sequential_vs_parallel   a sequential experiment against each parallel experiment of the same model
#                            setting, of its primary model, or of a mix whose primary model it uses
#   independent, shuffled    hit_by_4 against that control; `other_*` repeats the experiment's columns
_PAIR = _EXPERIMENT | dict.fromkeys(("kind", "other_method", "other_variant", "other_model"), _STRING)
# The smallest and largest possible value if nothing had failed or been skipped. Null if nothing is missing.
_BOUNDS: _Schema = {"least": _FLOAT, "most": _FLOAT}
_DIFFERENCE: _Schema = {
    "metric": _STRING,
    "matched": _STRING,  # The unit of equal compute: attempts, or for coverage and accuracy usd or tokens.
    "at": _FLOAT,  # The compute per trajectory at which both sides are evaluated, if it is the same.
    "value": _FLOAT,
    "other_value": _FLOAT,
    "difference": _FLOAT,  # value - other_value. `low` and `high` are its interval.
    "low": _FLOAT,
    "high": _FLOAT,
    "problems": _INT,
    # higher, lower, or within_noise if the interval contains 0. Null if another test must agree and does not.
    "verdict": _STRING,
    "p": _FLOAT,
    **_BOUNDS,
}
# `by` is one of the benchmark's breakdown columns, and `level` is its value for the row's problems.
_BREAKDOWN: _Schema = {"by": _STRING, "level": _STRING}
_AGREEMENT = {**_ESTIMATE, "only_first_correct": _INT, "only_second_correct": _INT}

TABLES: dict[str, _Schema] = {
    # One row per experiment in the plan.
    "experiments": {
        **_EXPERIMENT,
        "rule": _STRING,  # per_cluster or pooled. Null with one state (direct, parallel): there is no search.
        "independent": _BOOL,  # Its answers are independent samples, like those of `parallel`.
        "stops": _BOOL,  # It has stop = "agreement", so only accuracy, coverage and cost are measured.
        "population": _INT,  # N, K and T: the largest values in the experiment.
        "parents": _INT,
        "states": _INT,
        "seeds": _INT,
        "attempts": _INT,  # Answers per trajectory. `coverage` is evaluated at this point.
        "eps0": _FLOAT,  # The applied threshold. With the pooled rule, it is the answer-level threshold.
        "short": _BOOL,  # Most chains have fewer than 20 states, so drift alone scores a hit.
        "hits_hidden": _BOOL,  # It is smaller than the paper's or ends early, so attractors may be missed.
        "ended": _INT,  # Trajectories that the method ended early.
        "groups": _INT,  # One per planned problem. The next nine columns count groups.
        "finished": _INT,
        "unfinished": _INT,
        "searched": _INT,
        "too_small": _INT,  # Too few answers for any attractor.
        "not_embedded": _INT,
        "not_searched": _INT,  # The search exceeded its work limit.
        "cut_to_five": _INT,  # Only the first five states were searched.
        "in_blocks": _INT,  # The seeds were searched in separate blocks.
        "partly_searched": _INT,  # Only the largest clusters were searched.
        "answers": _INT,
        "no_final": _INT,  # Answers in which the grader found no final answer.
        "no_final_keys": pl.List(_INT),  # The keys of a few such answers.
        "empty": _INT,  # Empty replies. They are counted only once they have been through the embed stage.
        "truncated": _INT,
        "no_gold": _INT,
        "grader_errors": _INT,  # Including timeouts.
        "pending": _INT,  # Answers that have no grade yet.
        "failed_calls": _INT,  # Generation calls only.
        "usd": _FLOAT,  # The cost of generation at list prices. Null if any call's price is unknown.
        "tokens": _INT,  # Output tokens of generation.
    },
    # `metric` is the name of a function in `metrics/`. For an excess over chance, n counts problems.
    "metrics": {**_EXPERIMENT, "metric": _STRING, **_ESTIMATE, **_BOUNDS},
    "metrics_by": {**_EXPERIMENT, **_BREAKDOWN, "metric": _STRING, **_ESTIMATE, **_BOUNDS},
    # `curve` is the name of a function in `metrics/`, or a key of `COST_CURVES` or `SCORE_CURVES`.
    "curves": {**_EXPERIMENT, "curve": _STRING, "x": _FLOAT, **_ESTIMATE},
    # Paired differences over the problems that both sides finished, not corrected for multiple testing.
    # For the metric relative_cost, `value` is this side's USD divided by the other side's.
    "comparisons": {**_PAIR, **_DIFFERENCE},
    "comparisons_by": {**_PAIR, **_BREAKDOWN, **_DIFFERENCE},
    # The basis of the report's findings. Intervals, p and verdicts are corrected for the number of claims,
    # `among`, and allow for missing data. `claims/` says which rows have no verdict. An experiment column is
    # filled only if all pooled experiments have the same value.
    "claims": {
        "claim": _STRING,
        **_DIFFERENCE,
        "experiments": _INT,
        "opposite": _INT,  # The experiments whose own difference has the other sign.
        "among": _INT,
        "over_seeds": _BOOL,  # The run has one problem, and `problems` counts blocks of its seeds.
        "interim": _BOOL,  # The run is unfinished, so the interval is valid however often it is computed.
        **dict.fromkeys(("models", "other_models"), pl.List(_STRING)),  # The model settings of each side.
    }
    | {name: dtype for name, dtype in _PAIR.items() if name != "kind"},
    # Each arm of a fork or a planted answer, pooled over benchmarks. `kind` is rate (its own estimate),
    # fork_vs_control, fork_vs_restart, fork_vs_guessing, fork_value or fork_leader. No interval is corrected.
    "forks": {**_EXPERIMENT, "kind": _STRING, "other_model": _STRING, **_DIFFERENCE, "n": _INT},
    # One row per planned problem.
    "sample": {
        "benchmark": _STRING,
        "problem": _STRING,
        "rank": _INT,  # Its index in the seeded order in which problems start.
        "in_prefix": _BOOL,  # It and all earlier problems have ended and are graded, so the claims use it.
        "cluster": _INT,  # The statistical unit: problems with equal questions or `cluster_by` share one.
    },
    # Accuracy at the benchmark's common budget. `at` is the budget per trajectory in the unit `matched`, and
    # `spent` is how much of it the experiment uses.
    "budgets": {**_EXPERIMENT, "matched": _STRING, "at": _FLOAT, "spent": _FLOAT, **_ESTIMATE},
    # Problems that at least one seed solved, with equal seeds and attempts on both sides (Figures 9 and 15).
    "solved": {**_PAIR, **dict.fromkeys(("attempts", "both", "only_this", "only_other", "neither"), _INT)}
    | dict.fromkeys(("only_this_ids", "only_other_ids"), pl.List(_STRING)),
    # Equally weighted means over the sequential experiments, as in the paper's abstract. `average` is:
    #   hit_by_4, different_correctness   that metric, for single models only
    #   METRIC_mix_vs_primary             the difference in hit_by_4, hit_by_4_excess, coverage or accuracy
    #   coverage_mix_vs_parallel          a sequential mix minus its parallel samples, at equal attempts
    "averages": {"average": _STRING, "value": _FLOAT, "low": _FLOAT, "high": _FLOAT, "experiments": _INT},
    # hit_by_4 on a sample of problems, with `setting` (seed, eps0 or answers_per_cluster) changed to `level`.
    "stability": {
        **_EXPERIMENT,
        "setting": _STRING,
        "level": _FLOAT,
        **_ESTIMATE,
        "base": _FLOAT,  # hit_by_4 on the same groups with unchanged settings.
        "mean": _FLOAT,  # The mean of value and base. Table 4 is mean ± spread for the setting seed.
        "spread": _FLOAT,
    },
    # How often the audit judge agreed with the first judge. n counts answers.
    "judges": {"benchmark": _STRING, **_AGREEMENT},
    "judges_by_method": {"benchmark": _STRING, "method": _STRING, **_AGREEMENT},
    # The hosts that served generation calls. `share` is a fraction of that model's calls in the experiment.
    "hosts": {**_EXPERIMENT, "drawn": _STRING, "host": _STRING, "calls": _INT, "share": _FLOAT},
    # Totals over all stored calls, including those outside the plan.
    "usage": {
        "drawn": _STRING,
        "stage": _STRING,
        **dict.fromkeys(("calls", "input_tokens", "output_tokens", "reasoning_tokens"), _INT),
        **dict.fromkeys(("cached_tokens", "truncated", "resampled", "failures", "unpriced"), _INT),
        "cost": _FLOAT,  # The recorded cost, excluding `unpriced` calls. Null if all calls are unpriced.
    },
    # One row per planned group.
    "groups": {
        **_GROUP,
        # searched, too_small, not_searched, not_embedded, unfinished, independent, stopping or scores_only.
        "status": _STRING,
        "states_searched": _INT,
        "clusters": _INT,
        "mixed_clusters": _INT,
        "attractors": _INT,
    },
    # One row per planned trajectory. A null step means "never", or "unknown" if its flag is null too.
    "trajectories": {
        **_GROUP,
        "seed": _INDEX,
        "finished": _BOOL,
        "ended": _BOOL,  # The method ended it early.
        "answers": _INT,
        "hit_by_4": _BOOL,
        "entry_step": _INT,  # The step of its first state in an attractor.
        "ends_in": _INT,  # The index of the attractor that contains its last searched state.
        "stalled": _BOOL,
        "ended_stalled": _BOOL,  # Its last three states have one final answer.
        "stuck": _BOOL,  # That final answer is incorrect.
        "solved": _BOOL,
        "solved_step": _INT,
        "accuracy": _FLOAT,  # The accuracy of its last state's output.
        "best_score": _FLOAT,  # Null if no answer has a score, or if the benchmark has only verdicts.
        "final_score": _FLOAT,
        "usd": _FLOAT,
        "tokens": _INT,
    },
    # One row per group and metric. All estimates are computed from these: see `metrics.metric.Tally`.
    "tallies": {
        **_GROUP,
        "name": _STRING,
        "start": _INT,
        "count": pl.List(_FLOAT),
        "n": pl.List(_FLOAT),
        **dict.fromkeys(("absent", "least", "most"), _FLOAT),
    },
    "attractors": {
        **_GROUP,
        "attractor": _INT,  # Its index within the group, from 0.
        "clusters": pl.List(_INDEX),
        "answers": _INT,
        "escape": _FLOAT,  # Of the answers with a parent in the attractor, the fraction outside it.
        "holds_correct": _BOOL,  # Null if no answer is known to be correct and too few have a verdict.
    },
    # One row per stored answer in the plan, grouped by problem. The file is large, so scan it with a filter
    # on benchmark and problem. Joining each answer's cluster to its parents' gives the transition graph.
    "labels": {
        **_GROUP,
        "seed": _INDEX,
        "step": _INDEX,
        "slot": _INDEX,
        "key": _INT,
        "parents": pl.List(_INDEX),
        "drawn": _STRING,
        "correct": _BOOL,
        "cluster": _INDEX,  # Numbered from 0 in order of first appearance. Null if empty or not clustered.
        "in_attractor": _BOOL,
        "escaped": _BOOL,  # It has a parent in an attractor, but shares an attractor with no parent.
        "switched": _BOOL,  # It has parents in an attractor, and other models wrote all of those.
    },
    # A single row.
    "summary": {
        "settings": _STRING,  # The job's [analysis] table, as JSON.
        "seed_blocks": _INT,  # If not 0, the run has one problem, and `problems` counts blocks of its seeds.
        "stored_answers": _INT,  # The row count of `answers`. If it has grown since, the results are stale.
        "analysed_answers": _INT,  # The stored answers that are in the plan.
    },
}
