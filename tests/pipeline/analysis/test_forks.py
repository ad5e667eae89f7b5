"""The analysis of forks and of mixes of stored samples, on planted runs."""

import numpy as np
import polars as pl
import pytest

import tts_async
from benchmarks import forks
from benchmarks.array_runs import GOLD, AnswerArrays, build_analyzed_run, make_experiment
from tts_async.commands.compare import summarize_comparison
from tts_async.config.job import Fork
from tts_async.errors import InputError
from tts_async.pipeline.analysis.accounting import build_hosts_table
from tts_async.pipeline.analysis.claims import CLAIMS
from tts_async.pipeline.analysis.forks.points import read_arms
from tts_async.pipeline.report.findings.forks import describe_recovery, recommend_arm
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.tables.cells import build_experiment_table, make_count_cell
from tts_async.pipeline.report.tables.forks import format_arm
from tts_async.store.schemas import EXPERIMENT_COLUMNS


@pytest.fixture(scope="module")
def ranked_run(tmp_path_factory):
    """All 24 chains are stuck. `other` frees 18 of them, `rival` 6, and independent samples none."""
    source = make_experiment("b", "self_refine", "primary", 2, 3)
    prefix = np.ones((12, 2, 3, 1), int)
    settings = {"states": 4, "fork": Fork(source="self_refine", state=3), "source": source.label}
    arrays = [
        AnswerArrays(source, prefix),
        AnswerArrays(make_experiment("b", "parallel", "primary", 1, 4), np.full((12, 1, 1, 4), 2)),
        AnswerArrays(make_experiment("b", "self_refine", "rival", 2, 3), prefix),
    ]
    for model, recovery_count in (("primary", 0), ("rival", 6), ("other", 18)):
        finals = np.where(np.arange(24) < recovery_count, GOLD, 1).reshape(2, 12).T.reshape(12, 2, 1, 1)
        arrays.append(
            AnswerArrays(source.model_copy(update=settings | {"model": model, "name": "arm"}), finals)
        )
    return build_analyzed_run(tmp_path_factory.mktemp("forks"), arrays)


def test_the_recommendation_inherits_the_shares_of_decided_claims(ranked_run):
    claims = ranked_run.result("claims")
    best = claims.filter(claim="fork_best_value").row(0, named=True)
    assert (best["model"], best["verdict"]) == ("other", "higher")

    def count_decided(name):
        return claims.filter(pl.col("verdict").is_in(["higher", "lower"]), claim=name).height

    dependent_names = {item.name for item in CLAIMS.values() if item.requires}
    undivided_names = set(claims["claim"]) - dependent_names - {"fork_recovery", "fork_best_value"}
    # `other` passes its half of the share of `fork_recovery` through its two dependent claims.
    assert count_decided("fork_beyond_restart") == 1
    share_count = 1 + 1 / 2 + sum(map(count_decided, undivided_names))
    uncorrected_p = ranked_run.result("forks").filter(kind="fork_leader")["p"].item()
    assert best["p"] == pytest.approx(uncorrected_p / (0.8 * share_count / best["among"]))


def test_the_findings_name_the_arm_that_frees_trajectories(ranked_run):
    results = Results(ranked_run)

    assert describe_recovery(results).answer == "Continuing with other."
    assert "A restart with independent samples recovers 0.0%" in describe_recovery(results).statement
    assert recommend_arm(results).answer == "other."
    control = results.get_rows("forks", model="primary")[0]
    assert format_arm(results, control) == "arm/primary"  # Its source has the same model.


def test_an_arm_is_listed_by_host_and_a_restarted_server_is_one_host(ranked_run):
    arm = dict(zip(EXPERIMENT_COLUMNS, ranked_run.manifest.job.experiments[-1].label, strict=True))
    hosts = ["127.0.0.1:4001", "127.0.0.1:4002"]
    usage = pl.DataFrame(
        [arm | {"drawn": "other", "stage": "generate", "host": host, "calls": 3} for host in hosts]
    )
    table = build_hosts_table([usage], ranked_run.manifest.job)
    assert table.select("host", "calls", "share").rows() == [("127.0.0.1", 6, 1)]

    rows = [(arm, {"calls": make_count_cell(6)})]
    assert len(build_experiment_table(Results(ranked_run), "Hosts", "", {"calls": "Calls"}, rows).rows) == 1


@pytest.mark.parametrize(
    ("a", "b", "recoveries", "escapes"),
    [
        ("arm/other", "arm/rival", (18, 6), (18, 6)),
        ("self_refine/primary", "arm/other", (0, 18), (0, 18)),
        ("arm/rival", "parallel", (6, 0), (6, 24)),
    ],
)
def test_compare_pairs_an_arm_by_fork_point(ranked_run, a, b, recoveries, escapes):
    rows = tts_async.compare(ranked_run, a, b)

    for metric, counts in (("recovery_rate", recoveries), ("escape_rate", escapes)):
        values = rows.filter(metric=metric).select("value", "other_value").row(0)
        assert values == pytest.approx(np.divide(counts, 24))
    assert rows.drop_nulls("verdict")["metric"].to_list() == ["recovery_rate"]


def test_compare_refuses_an_experiment_from_other_states(ranked_run):
    summary = summarize_comparison(ranked_run.directory, "arm/other", "arm/rival")
    assert "A is higher than B in recovery_rate." in summary.sentences
    with pytest.raises(InputError, match="does not start from the fork state"):
        tts_async.compare(ranked_run, "arm/other", "self_refine/rival")


@pytest.mark.slow
@pytest.mark.parametrize("design", forks.NULL_DESIGNS)
def test_selecting_stuck_trajectories_creates_no_claim(design):
    assert not forks.run_null_trial(design, "stuck", seed=0, problem_count=100)


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_rates_and_missing_arms(tmp_path, fails):
    """Each problem has four seeds: one recovers, one moves to another incorrect answer, one regresses."""
    source = make_experiment("b", "self_refine", "primary", 4, 3)
    prefix = np.tile(np.array([1, 1, GOLD, GOLD])[None, :, None, None], (20, 1, 3, 1))
    finals = np.tile(np.array([GOLD, 2, 1, GOLD])[None, :, None, None], (20, 1, 1, 1))
    is_stored = np.ones(finals.shape, bool)
    is_stored[:4, 0] = False
    settings = {"states": 4, "fork": Fork(source="self_refine", state=3), "source": source.label}
    control, arm = (source.model_copy(update=settings | {"model": model}) for model in ("primary", "other"))
    arrays = [
        AnswerArrays(source, prefix),
        AnswerArrays(control, prefix[:, :, :1]),
        AnswerArrays(arm, finals, is_stored=is_stored, fails=fails),
    ]
    run = build_analyzed_run(tmp_path, arrays)

    assert run.result("experiments").height == 1
    assert run.result("sample")["in_prefix"].all() == fails
    assert run.result("claims")["interim"].all() != fails
    if fails:
        rates = dict(run.metrics().filter(model="other").select("metric", "value").rows())
        expected = {"escape_rate": 56 / 76, "recovery_rate": 16 / 36, "regression_rate": 0.5}
        assert rates == pytest.approx(expected | {"solved_rate": 16 / 36})
        claim = run.result("claims").filter(claim="fork_recovery")
        assert claim.select("least", "most").row(0) == pytest.approx((16 / 40, 20 / 40))


def test_a_grader_error_is_not_a_failure_to_recover(tmp_path):
    source = make_experiment("b", "self_refine", "primary", 2, 3)
    settings = {"states": 4, "fork": Fork(source="self_refine", state=3), "source": source.label}
    finals = np.ones((2, 2, 3, 1), int)
    arrays = [
        AnswerArrays(source, finals),
        AnswerArrays(source.model_copy(update=settings), finals[:, :, :1]),
    ]
    run = build_analyzed_run(tmp_path, arrays)
    assert read_arms(run)[0].points["solved_rate"].to_list() == [0] * 4

    failed_key = run.answers().filter(step=4).collect()["key"][0]
    grades = pl.read_parquet(path := run.directory / "grades.parquet")
    outcome = pl.when(key=failed_key).then(pl.lit("error")).otherwise("outcome")
    grades.with_columns(outcome=outcome).write_parquet(path)
    assert read_arms(run)[0].points["solved_rate"].null_count() == 1


def test_a_mix_is_evaluated_from_stored_samples(tmp_path):
    samples = {"primary": [GOLD, 1, 1, 1], "other": [GOLD, GOLD, 2, 2]}
    arrays = [
        AnswerArrays(make_experiment("b", "parallel", model, 1, 4), np.tile(finals, (8, 1, 1, 1)))
        for model, finals in samples.items()
    ]
    run = build_analyzed_run(tmp_path, arrays)

    result = run.evaluate_mix({"primary": 2, "other": 1})
    assert result.filter(metric="coverage")["value"].item() == pytest.approx(1 - 1 / 2 * 1 / 2)
    # With probability 1/2, `primary` has one correct sample. The vote then wins, or is a three-way tie.
    expected = 1 / 2 * (1 / 2 + 1 / 2 * 1 / 3)
    assert result.filter(pl.col("metric") == "accuracy")["value"].item() == pytest.approx(expected, abs=0.04)
    with pytest.raises(InputError, match="has 4 graded independent samples of 'other'"):
        run.evaluate_mix({"other": 5})
