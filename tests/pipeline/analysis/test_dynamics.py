from string import ascii_lowercase

import polars as pl
import pytest

from tests.pipeline.analysis.synthetic_groups import CASES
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
    run_analysis,
)
from tts_async.pipeline.analysis.search import per_cluster
from tts_async.store.writer import RunWriter


def label_by_letter(answers):
    return [row | {"given_cluster": row["letter"]} for row in answers]


def make_three_chains(**position):
    """Return two chains that enter `a` by state 4, and one that enters the correct answer at state 6."""
    letters = ["x" + "a" * 29, "xyz" + "a" * 27, "uvuvw" + "C" * 25]
    return [
        row
        for seed, trajectory in enumerate(letters)
        for row in make_chain(trajectory, seed=seed, **position)
    ]


def get_final_attractor_letters(run, answers):
    """Return the letters of the attractor in which the first trajectory ends."""
    clusters = get_single_row(run, "attractors", attractor=run.result("trajectories")["ends_in"][0])[
        "clusters"
    ]
    return {
        answers[key]["letter"]
        for key in run.result("labels").filter(pl.col("cluster").is_in(clusters))["key"]
    }


@pytest.mark.slow
async def test_solved_cases_give_expected_counts(tmp_path):
    answers = []
    for case in CASES:
        for index, (label, parents, correct) in enumerate(
            zip(case["clusters"], case["parents"], case["correct"], strict=True)
        ):
            state, slot = divmod(index, case["slots"])
            seed, step = divmod(state, case["steps"])
            answers.append(
                {"model": str(case["id"]), "seed": seed, "step": step + 1, "slot": slot}
                | {"parents": [parent % case["slots"] for parent in parents], "given_cluster": str(label)}
                | {"letter": "C" if correct else "w"}
            )
    run = await run_analysis(build_run(tmp_path, answers, shuffles=0))
    for case in CASES:
        actual, counts = get_counts(run, model=str(case["id"])), case["counts"]
        assert actual["hit_by_4"] == (counts["hit_by_4"], counts["trajectories"]), case["id"]
        for metric in ("different_attractors", "different_correctness"):
            assert actual.get(metric, (0, 0)) == (counts[metric], counts["pairs"]), case["id"]


@pytest.mark.parametrize("settings", [{"answers_per_cluster": 1}, {"group_by": "final_answer"}])
async def test_attractors_appear_in_every_table(tmp_path, settings):
    run = await run_analysis(build_run(tmp_path, make_three_chains(), **settings))
    actual = get_counts(run)
    assert actual["hit_by_4"] == actual["stalled"] == (2, 3)
    assert actual["different_attractors"] == actual["different_correctness"] == (2, 3)
    assert run.result("trajectories")["entry_step"].to_list() == [2, 4, 6]
    assert run.result("attractors").select("answers", "holds_correct").rows() == [(25, True), (56, False)]
    assert run.result("labels")["in_attractor"].sum() == 81
    assert [3 * get_curve(run, "hit_by_state")[t] for t in range(1, 8)] == [0, 1, 1, 2, 2, 3, 3]
    assert [3 * get_curve(run, "coverage_by_entry")[x] for x in (-1, 0, 1)] == [0, 1, 1]


async def test_coverage_by_entry_counts_all_trajectories_at_all_points(tmp_path):
    early, late = make_chain("C" + "a" * 11, problem="early"), make_chain("uvwxy" + "a" * 20, problem="late")
    run = await run_analysis(build_run(tmp_path, label_by_letter([*early, *late])))
    assert get_curve(run, "coverage_by_entry") == {x: 0.5 * (x >= -1) for x in range(-5, 20)}


@pytest.mark.parametrize(("outcome", "holds_correct"), [("?", False), ("~", None)])
async def test_attractor_verdict_ignores_error_but_not_pending(tmp_path, outcome, holds_correct):
    answers = label_by_letter(make_chain("x" + "a" * 12))
    answers[5]["letter"] = outcome
    assert (
        get_single_row(await run_analysis(build_run(tmp_path, answers)), "attractors")["holds_correct"]
        is holds_correct
    )


async def test_split_state_is_in_both_attractors(tmp_path):
    answers = [*make_population("wxyz", *["aabb"] * 4), *make_population("wxyz", "abyz", seed=1)]
    answers += make_population("aabb", "aabb", seed=2)
    run = await run_analysis(build_run(tmp_path, label_by_letter(answers)))
    assert run.result("attractors").height == 2
    assert run.result("trajectories")["hit_by_4"].to_list() == [True, False, True]


@pytest.mark.parametrize(
    ("first", "extra_seeds", "ends_in"),
    [
        ("aaabbb", [], "a"),  # The last tie-breaker is the earliest answer.
        ("bbbaaa", [], "b"),
        ("aaabbb", ["ua"], "b"),  # Fewer answers take precedence over that.
        ("aaabbb", ["ua", "ua", "bu"], "a"),  # A lower escape rate takes precedence over both.
    ],
)
async def test_final_attractor_tie_breaking_order(tmp_path, first, extra_seeds, ends_in):
    answers = make_population("xxxyyy", *[first] * 4)
    answers += [
        row for seed, states in enumerate(extra_seeds, 1) for row in make_population(*states, seed=seed)
    ]
    assert get_final_attractor_letters(
        await run_analysis(build_run(tmp_path, label_by_letter(answers))), answers
    ) == {ends_in}


@pytest.mark.parametrize(("last", "ends_in"), [("hhhaab", "ha"), ("hhhabb", "hb")])
async def test_final_attractor_has_most_of_last_state(tmp_path, last, ends_in):
    # The escape rate of h is too high alone, but not in a set with a or with b.
    answers = [
        *make_population("uvwxyz", last),
        *make_seeds(
            lambda states, **position: make_population(*states, **position),
            "u",
            *["hhhhh"] * 8,
            *["hhhah", "hhhbh"] * 4,
        )[1:],
    ]
    run = await run_analysis(build_run(tmp_path, label_by_letter(answers)))
    assert run.result("attractors").height == 2
    assert get_final_attractor_letters(run, answers) == set(ends_in)


async def test_escape_after_model_switch_is_labelled(tmp_path):
    answers = label_by_letter(make_chain("x" + "a" * 21 + "yz", model="mix"))
    answers[22]["drawn"] = "weak"
    run = await run_analysis(build_run(tmp_path, answers))
    assert run.result("labels").filter("escaped", "switched")["step"].to_list() == [23]


async def test_independent_control_uses_group_parents(tmp_path):
    answers = [
        *make_three_chains(),
        *make_samples("x" + "a" * 29 + "bcdef" * 12 + "unused"),
        *make_three_chains(model="weak"),
        *make_samples("xa" * 44, model="weak"),
    ]
    run = await run_analysis(build_run(tmp_path, answers, answers_per_cluster=1))
    assert get_counts(run, method="self_refine", model="m")["hit_by_4_independent"] == (1, 3)
    assert get_single_row(run, "comparisons", kind="independent")["difference"] == pytest.approx(1 / 3)
    assert get_counts(run, method="self_refine", model="m")["hit_by_4_excess"] == pytest.approx((1 / 3, 1))
    assert set(get_curve(run, "coverage_by_entry_independent", model="m").values()) == {0}
    assert "hit_by_4_independent" not in get_counts(run, model="weak"), (
        "88 samples are too few for 90 answers"
    )


async def test_shuffling_removes_order_dependent_hits(tmp_path):
    answers = [
        row
        for seed, cycle in enumerate(["ab", "cd", "ef"])
        for row in make_chain(str(seed) + cycle * 15, seed=seed)
    ]
    actual = get_counts(await run_analysis(build_run(tmp_path, label_by_letter(answers), shuffles=10)))
    assert (actual["hit_by_4"], actual["hit_by_4_shuffled"]) == ((3, 3), (0, 3))


async def test_unsearchable_groups_are_counted_and_excluded(tmp_path, monkeypatch):
    monkeypatch.setattr(per_cluster, "MAX_CLUSTERS", 20)
    wide, small = make_chain(ascii_lowercase, problem="wide"), make_chain("x" + "a" * 9, problem="small")
    answers = [
        *make_three_chains(problem="waiting"),
        *make_three_chains(problem="short"),
        *make_three_chains(),
        *wide,
        *small,
    ]
    run = build_run(tmp_path, answers, answers_per_cluster=1)
    edit_table(run, "embedded", lambda rows: rows.filter(pl.col("key") != 5))
    edit_table(
        run,
        "plan",
        lambda rows: rows.with_columns(pl.col("states", "answers") + (pl.col("problem") == "short")),
    )
    counts = get_single_row(await run_analysis(run), "experiments")
    statuses = ("searched", "not_searched", "not_embedded", "unfinished", "too_small")
    assert [counts[name] for name in statuses] == [1] * 5
    hit = get_single_row(run, "metrics", metric="hit_by_4")
    assert (hit["count"], hit["n"], hit["least"], hit["most"]) == (2, 3, 2 / 4, 3 / 4)


async def test_single_cluster_group_has_no_hit_rate(tmp_path):
    run = await run_analysis(build_run(tmp_path, make_chain("x" + "a" * 11)))
    assert (get_single_row(run, "groups")["status"], "hit_by_4" in get_counts(run)) == ("too_small", False)


async def test_population_search_uses_five_states(tmp_path):
    states = ["xxyyzz", *["aaaaaa"] * 4, "bcdefg"]
    answers = [*make_population(*states), *make_population(*states, seed=1)]
    run = await run_analysis(build_run(tmp_path, label_by_letter(answers)))
    assert (
        get_single_row(run, "experiments")["cut_to_five"],
        get_single_row(run, "groups")["states_searched"],
    ) == (1, 5)
    assert get_counts(run)["hit_by_4"] == (2, 2)
    assert run.result("labels").drop_nulls("cluster")["step"].to_list() == sorted([1, 2, 3, 4, 5] * 6) * 2


async def test_six_population_seeds_are_split_into_blocks(tmp_path):
    attractor_letters = "aabaa."
    answers = [
        row
        for seed, letter in enumerate(attractor_letters)
        for row in make_population(
            "mnopqrstuvwx", *[letter * 12 if letter != "." else "mnopqrstuvwx"] * 4, seed=seed
        )
    ]
    # Each answer's parent is in the next slot, so the last seed changes letter at every transition.
    answers = [row | {"parents": [(row["slot"] + 1) % 12]} if row["step"] > 1 else row for row in answers]
    run = await run_analysis(build_run(tmp_path, answers))
    assert (get_single_row(run, "experiments")["in_blocks"], get_counts(run)["hit_by_4"]) == (1, (5, 6))
    assert get_counts(run)["different_attractors"] == (2, 4)
    assert run.result("attractors")["answers"].sort().to_list() == [48, 96, 96]


async def test_fallback_searches_largest_clusters(tmp_path):
    answers = [
        *make_population("ABDEFGHIJKLM", *["a" * 12] * 4),
        *make_population("bcdefghijklm", "nopqrstuvwxy", seed=1),
    ]
    run = await run_analysis(build_run(tmp_path, answers, group_by="final_answer"))
    hit = get_single_row(run, "metrics", metric="hit_by_4")
    assert (hit["count"], hit["n"], hit["least"], hit["most"]) == (1, 2, 0.5, 1)
    assert get_single_row(run, "experiments")["partly_searched"] == 1


async def test_failed_call_excludes_only_its_trajectory(tmp_path):
    stuck = [row for row in make_three_chains() if row["seed"] < 2 or row["step"] <= 9]
    run = build_run(tmp_path, label_by_letter([*stuck, *make_samples("x" + "a" * 27 + "bcdef" * 7 + "bc")]))
    fail_trajectory(run, seed=2, states=30, answers=30)
    fail_trajectory(run, method="parallel", states=1, answers=90)
    hit = get_single_row(await run_analysis(run), "metrics", metric="hit_by_4")
    assert (hit["count"], hit["n"], hit["least"], hit["most"]) == (2, 2, 2 / 3, 1)
    assert get_counts(run)["hit_by_4_independent"] == (1, 2)


async def test_stalled_answer_over_cluster_cap_is_hidden(tmp_path):
    paraphrases = [row | {"given_cluster": str(row["step"] % 5)} for row in make_chain("x" + "a" * 29)]
    actual = get_counts(
        await run_analysis(
            build_run(tmp_path, paraphrases + label_by_letter(make_chain("x" + "a" * 29, problem="q")))
        )
    )
    assert (actual["hit_by_4"], actual["hidden_by_cap"]) == ((1, 2), (1, 2))


async def test_empty_replies_get_no_cluster(tmp_path):
    run = await run_analysis(
        build_run(tmp_path, [*make_chain("a.b."), *make_chain("....", problem="q")], answers_per_cluster=1)
    )
    assert run.result("labels")["cluster"].to_list() == [0, None, 1, *[None] * 5]
    assert get_single_row(run, "experiments")["empty"] == 6


async def test_mixed_clusters_are_counted(tmp_path):
    answers = [
        row | {"given_cluster": label} for row, label in zip(make_chain("abcc.d"), "112233", strict=True)
    ]
    assert get_counts(await run_analysis(build_run(tmp_path, answers)))["mixed_clusters"] == (1, 3)


async def test_stability_varies_one_setting(tmp_path):
    answers = [*make_chain("x" + "a" * 12 + "y"), *make_chain("xyz" * 4, problem="q")]
    run = build_run(tmp_path, answers, answers_per_cluster=4, sweep_problems=2, stability_problems=1)
    # Under the next seed, all answers of the sampled problem have the same vector.
    edit_table(
        run,
        "embedded",
        lambda rows: pl.concat(
            [rows, rows.head(14).with_columns(analysis_seed=1, vector_key=1)], how="vertical_relaxed"
        ),
    )
    table = (await run_analysis(run)).result("stability")
    assert set(table.select("setting", "level", "value", "base", "problems").rows()) == {
        ("eps0", 0.05, 0, 0.5, 2),
        ("eps0", 0.2, 0.5, 0.5, 2),
        ("answers_per_cluster", 3, 0.5, 0.5, 2),
        ("answers_per_cluster", 6, 0.5, 0.5, 2),
        ("seed", 1, 0, 1, 1),
    }


async def test_vectors_of_previous_embedder_are_ignored(tmp_path):
    run = build_run(tmp_path, make_three_chains(), answers_per_cluster=1)
    with RunWriter(tmp_path) as writer:
        writer.extend("vectors", pl.DataFrame({"key": [1000], "vector": [[1.0, 0.0]]}))
    assert get_counts(await run_analysis(run))["hit_by_4"] == (2, 3)
