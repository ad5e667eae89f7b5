from collections import Counter
from itertools import combinations
from math import comb
from statistics import mean

import polars as pl
import pytest

from tests.pipeline.analysis.synthetic_runs import (
    build_run,
    edit_table,
    fail_trajectory,
    get_counts,
    get_curve,
    get_single_row,
    make_chain,
    make_population,
    make_samples,
    make_seeds,
    mark_imported,
    run_analysis,
)
from tts_async.store.writer import RunWriter

CALL_POSITION = {"key": -1, "benchmark": "b", "method": "self_refine", "variant": "", "model": "m", "seed": 0}


async def test_chain_coverage_accuracy_and_retention(tmp_path):
    run = await run_analysis(build_run(tmp_path, make_seeds(make_chain, "aCCa", "aaaC", "abab")))
    assert get_curve(run, "coverage_by_attempt") == {1: 0, 2: 1 / 3, 3: 1 / 3, 4: 2 / 3}
    assert get_curve(run, "accuracy_by_state") == {1: 0, 2: 1 / 3, 3: 1 / 3, 4: 1 / 3}
    assert get_curve(run, "retention_by_state") == {3: 1, 4: 0}
    assert [get_counts(run)[name] for name in ("coverage", "accuracy", "retention")] == [
        (2, 3),
        (1, 3),
        (1, 2),
    ]
    assert "stalled" not in get_counts(run), "there is no state after the fourth"


async def test_population_accuracy_is_state_mean(tmp_path):
    run = await run_analysis(build_run(tmp_path, make_population("aaCa", "CCCa", "aaaa", "CaaC")))
    assert list(get_curve(run, "accuracy_by_state").values()) == [0.25, 0.75, 0, 0.5]
    assert get_counts(run)["retention"] == (3, 8)
    assert [get_curve(run, "coverage_by_attempt")[x] for x in (2, 3)] == [0, 1]


async def test_parallel_samples_use_pass_at_k_and_majority_vote(tmp_path):
    run = await run_analysis(build_run(tmp_path, make_seeds(make_samples, "CCab", "aaCb", "abcd")))
    assert get_curve(run, "coverage_by_attempt") == pytest.approx(
        {k: 1 - comb(9, k) / comb(12, k) for k in (1, 2, 3, 4)}
    )
    assert get_counts(run)["accuracy"] == (1, 3)
    assert "hit_by_4" not in get_counts(run)


async def test_tree_of_thoughts_outputs_highest_score(tmp_path):
    answers = make_population("aC", "Cb", method="tree_of_thoughts")
    run = await run_analysis(build_run(tmp_path, [row | {"score": 1.0 - row["slot"]} for row in answers]))
    assert get_curve(run, "accuracy_by_state") == {1: 0, 2: 1}


async def test_stalled_requires_one_answer_from_state_four(tmp_path):
    answers = make_seeds(make_chain, "xyzaaa", "xyzwaa", "aaaa.a", "aaa...")
    answers += make_population(*["xyz"] * 3, "aab", "a.b", "caa", model="weak")
    run = await run_analysis(build_run(tmp_path, answers))
    assert run.result("trajectories")["stalled"].to_list() == [True, True, False, True, None]


async def test_failed_trajectory_widens_bounds(tmp_path):
    answers = [
        *make_seeds(make_chain, "aC", "aa", "aaaa", problem="failed"),
        *make_seeds(make_chain, "aa", "aaaa", problem="running"),
    ]
    run = build_run(tmp_path, [*answers, *make_seeds(make_chain, "aaaa", "aaaC")])
    edit_table(run, "plan", lambda rows: rows.with_columns(states=4, answers=4))
    for seed in (0, 1):
        fail_trajectory(run, problem="failed", seed=seed, states=4, answers=4)
    rows = (await run_analysis(run)).metrics().select("metric", "count", "n", "least", "most").rows()
    assert {("coverage", 1, 3, 2 / 5, 3 / 5), ("accuracy", 1, 3, 1 / 5, 3 / 5)} <= set(rows)
    assert get_curve(run, "coverage_by_attempt") == {1: 0, 2: 1 / 5, 3: 0, 4: 1 / 3}
    counts = get_single_row(run, "experiments")
    assert (counts["unfinished"], counts["failed_calls"], get_single_row(run, "usage")["failures"]) == (
        2,
        2,
        2,
    )


async def test_missing_verdict_is_not_incorrect(tmp_path):
    answers = [
        *make_seeds(make_chain, "C?", "a?", "aa"),
        *make_seeds(make_chain, "C~", "CC", problem="judging"),
    ]
    run = await run_analysis(build_run(tmp_path, [*answers, *make_chain("__", problem="open")]))
    assert (get_counts(run)["coverage"], get_counts(run)["accuracy"]) == ((1, 2), (0, 1))
    assert [get_single_row(run, "experiments")[name] for name in ("grader_errors", "pending", "no_gold")] == [
        2,
        1,
        2,
    ]


async def test_isolated_grader_error_keeps_unsolved_trajectory(tmp_path):
    run = await run_analysis(build_run(tmp_path, make_seeds(make_chain, "a?aC", "a?aa", "a???")))
    assert get_counts(run)["coverage"] == (1, 2)
    assert run.result("trajectories")["solved"].to_list() == [True, False, None]


@pytest.mark.parametrize("letter", "?~")
async def test_unknown_final_answer_is_not_a_change(tmp_path, letter):
    run = build_run(tmp_path, make_seeds(make_chain, f"aaaa{letter}a", "aaaa.a"))
    edit_table(run, "grades", lambda rows: rows.with_columns(pl.col("canonical").replace(letter, None)))
    assert (await run_analysis(run)).result("trajectories")["stalled"].to_list() == [None, True]


async def test_no_gold_answers_omits_grade_metrics(tmp_path):
    answers = [
        row | {"given_cluster": label}
        for row, label in zip(make_chain("_" * 12), "x" + "a" * 11, strict=True)
    ]
    run = await run_analysis(build_run(tmp_path, answers))
    assert set(get_counts(run)) == {
        *("hit_by_4", "hit_by_4_shuffled", "hidden_by_cap", "stalled", "mixed_clusters"),
        *("stop_tokens_saved", "stop_answers_saved", "stalled_without_hit"),
    }
    assert get_single_row(run, "attractors")["holds_correct"] is None


@pytest.mark.parametrize(("imported_from", "value_at_three"), [(None, 0), ("file.csv", 0.5)])
async def test_only_imported_trajectory_counts_beyond_its_length(tmp_path, imported_from, value_at_three):
    run = build_run(tmp_path, make_seeds(make_chain, "aC", "aaa"))
    run.manifest.model_copy(update={"imported_from": imported_from}).save(tmp_path)
    run = await run_analysis(run)
    assert get_curve(run, "coverage_by_attempt") == {1: 0, 2: 0.5, 3: value_at_three}
    assert get_curve(run, "accuracy_by_state") == {1: 0, 2: 0.5, 3: value_at_three}


async def test_early_ending_import_counts_in_comparison(tmp_path):
    run = build_run(tmp_path, [*make_seeds(make_chain, "aC", "aaaa"), *make_samples("aaaa")])
    run.manifest.model_copy(update={"imported_from": "file.csv"}).save(tmp_path)
    assert (
        get_single_row(await run_analysis(run), "comparisons", metric="accuracy", matched="attempts")["value"]
        == 0.5
    )


async def test_short_flag_uses_median_length(tmp_path):
    run = await run_analysis(build_run(tmp_path, make_seeds(make_chain, "a" * 5, "a" * 12, "a" * 30)))
    assert get_single_row(run, "experiments")["short"]


async def test_unplanned_answers_are_ignored(tmp_path):
    run = build_run(tmp_path, make_seeds(make_chain, "aaC", "CCC"))
    edit_table(run, "plan", lambda rows: rows.filter(seed=0).with_columns(states=2, answers=2))
    assert get_counts(await run_analysis(run))["coverage"] == (0, 1)
    assert run.result("summary").select("stored_answers", "analysed_answers").row(0) == (6, 2)
    assert (get_single_row(run, "experiments")["usd"], get_single_row(run, "usage")["calls"]) == (2, 6)


async def test_comparison_uses_problems_finished_by_both(tmp_path):
    answers = []
    for problem, (mix, primary) in enumerate([("aaaC", "aaaa")] * 8 + [("Caaa", "aCaa"), ("aaaa", "C")]):
        answers += make_chain(mix, problem=str(problem), model="mix", drawn="weak")
        answers += make_chain(primary, problem=str(problem))
    run = build_run(tmp_path, answers, prices={"m": 1, "weak": 4})
    edit_table(run, "plan", lambda rows: rows.with_columns(states=4, answers=4))
    await run_analysis(run)
    by_attempts = get_single_row(run, "comparisons", metric="coverage", matched="attempts")
    assert (by_attempts["kind"], by_attempts["problems"], by_attempts["verdict"]) == (
        "mix_vs_primary",
        9,
        "higher",
    )
    assert by_attempts["difference"] == pytest.approx(8 / 9)
    # The primary model's four attempts cost as much as the mix's first attempt.
    by_usd = get_single_row(run, "comparisons", metric="coverage", matched="usd")
    assert (by_usd["at"], by_usd["difference"], by_usd["verdict"]) == (4, 0, "within_noise")
    assert list(get_curve(run, "coverage_by_usd", model="mix")) == [4, 8, 12, 16]
    assert [
        get_single_row(run, "solved")[name] for name in ("both", "only_this", "only_other", "neither")
    ] == [1, 8, 0, 0]
    assert get_single_row(run, "averages", average="coverage_mix_vs_primary")["value"] == pytest.approx(8 / 9)


async def test_sequential_and_parallel_match_on_cost(tmp_path):
    answers = [*make_chain("aaCC", drawn="weak"), *make_samples("Caa")]
    run = await run_analysis(build_run(tmp_path, answers, prices={"m": 5, "weak": 6}))
    comparisons = run.result("comparisons").filter(kind="sequential_vs_parallel")
    assert comparisons.select("metric", "matched", "at", "value", "other_value").rows() == [
        ("coverage", "attempts", 3, 1, 1),
        ("accuracy", "attempts", 3, 1, 0),
        ("relative_cost", "attempts", 3, 1.2, 1),
        ("coverage", "usd", 15, 0.5, 1),
        ("accuracy", "usd", 15, 0.5, 0),
        ("coverage", "tokens", 3e6, 1, 1),
        ("accuracy", "tokens", 3e6, 1, 0),
    ]


async def test_usd_comparison_pools_samples_of_all_seeds(tmp_path):
    answers = [*make_chain("aC", drawn="weak"), *make_seeds(make_samples, "aa", "aa", "aC")]
    run = await run_analysis(build_run(tmp_path, answers, prices={"m": 1, "weak": 2.5}))
    row = get_single_row(run, "comparisons", metric="coverage", matched="usd")
    assert (row["at"], row["value"], row["other_value"]) == pytest.approx((5, 1, 5 / 6))


@pytest.mark.parametrize(("letters", "tolerance"), [("CCab.", 1e-9), ("CCCaaab..CCabb", 0.12)])
async def test_majority_at_k_equals_mean_over_subsets(tmp_path, letters, tolerance):
    def compute_vote_accuracy(subset):
        counts = Counter(letter for letter in subset if letter != ".")
        leaders = [letter for letter in counts if counts[letter] == max(counts.values())]
        return leaders.count("C") / max(1, len(leaders))

    run = await run_analysis(build_run(tmp_path, make_samples(letters), prices={"m": 2, "weak": 1}))
    expected = [
        mean(map(compute_vote_accuracy, combinations(letters, k))) for k in range(1, len(letters) + 1)
    ]
    actual = get_curve(run, "majority_at_k")
    assert list(actual.values()) == pytest.approx(expected, abs=tolerance)
    assert (actual[1], actual[len(letters)]) == pytest.approx((expected[0], expected[-1]))
    assert get_curve(run, "accuracy_by_usd") == {2 * k: value for k, value in actual.items()}
    assert get_curve(run, "accuracy_by_tokens") == {1e6 * k: value for k, value in actual.items()}


async def test_custom_independent_method_keeps_output_and_is_control(tmp_path):
    run = await run_analysis(
        build_run(tmp_path, [*make_population("CCab", method="best_of"), *make_chain("aaaa")])
    )
    assert get_curve(run, "accuracy_by_attempt", method="best_of") == {4: 0.5}
    assert get_curve(run, "majority_at_k")[4] == 1
    assert get_single_row(run, "metrics", metric="repeat")["value"] == 1


async def test_early_ending_population_keeps_output_at_no_cost(tmp_path):
    answers = [*make_population("aa", "CC"), *make_population("aa", "aa", "aa", "aC", seed=1)]
    run = await run_analysis(mark_imported(build_run(tmp_path, answers)))
    assert get_curve(run, "accuracy_by_attempt") == {2: 0, 4: 0.5, 6: 0.5, 8: 0.75}
    assert get_curve(run, "accuracy_by_usd") == {2: 0, 4: 0.5, 5: 0.5, 6: 0.75}
    assert get_single_row(run, "metrics", metric="coverage")["least"] is None
    assert [get_single_row(run, "experiments")[name] for name in ("ended", "unfinished", "hits_hidden")] == [
        1,
        0,
        True,
    ]


async def test_breakdown_by_problem_columns(tmp_path):
    columns = {"p": {"topic": "sums"}, "q": {"topic": ["sums", "sets"]}, "r": {}}
    answers = [*make_chain("aC"), *make_chain("aa", problem="q"), *make_chain("CC", problem="r")]
    answers += [row for name in columns for row in make_chain("aC", problem=name, model="mix")]
    run = await run_analysis(build_run(tmp_path, answers, columns=columns))
    rows = run.result("metrics_by").filter(metric="accuracy", model="m", by="topic")
    assert rows.select("level", "value", "n").rows() == [("(none)", 1, 1), ("sets", 0, 1), ("sums", 0.5, 2)]
    differences = run.result("comparisons_by").filter(metric="accuracy", matched="attempts")
    assert differences["difference"].to_list() == [0, 1, 0.5]


async def test_unknown_price_is_not_zero(tmp_path):
    answers = [
        *make_chain("aC", model="mix"),
        *make_chain("aC", model="mix", drawn="weak", seed=1),
        *make_chain("aC"),
    ]
    run = await run_analysis(build_run(tmp_path, answers, prices={"m": 1, "weak": None}))
    assert run.result("experiments")["usd"].to_list() == [2, None]
    assert not get_curve(run, "coverage_by_usd", model="mix")
    assert run.result("comparisons").filter(matched="usd").is_empty()


async def test_recorded_cost_replaces_missing_price(tmp_path):
    run = build_run(tmp_path, make_chain("aC"))
    with RunWriter(tmp_path) as writer:
        critique = {"problem": "p", "step": 2, "slot": 0, "drawn": "gone", "cost": 0.25}
        writer.append("calls", CALL_POSITION | critique | {"stage": "generate"})
        writer.append("calls", CALL_POSITION | critique | {"stage": "summarize"})
    assert get_curve(await run_analysis(run), "coverage_by_usd") == {1: 0, 2.25: 1}


async def test_judge_agreement_counts_answers_with_both_verdicts(tmp_path):
    run = build_run(tmp_path, make_chain("CCaa"))
    audit = {
        "key": range(4),
        "correct": [True, True, False, False],
        "audit_correct": [True, False, False, None],
    }
    edit_table(run, "audit", lambda _: pl.DataFrame(audit).with_columns(benchmark=pl.lit("b")))
    row = get_single_row(await run_analysis(run), "judges")
    assert (row["count"], row["n"], row["only_first_correct"], row["only_second_correct"]) == (2, 3, 1, 0)
    assert get_single_row(run, "judges_by_method", method="self_refine")["count"] == 2
