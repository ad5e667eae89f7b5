"""The stuck rate, memory, and the bounds of `repeat` over missing answers."""

import asyncio
from itertools import pairwise
from random import Random
from statistics import fmean

import pytest

from tests.pipeline.analysis.synthetic_runs import (
    build_run,
    get_single_row,
    make_chain,
    make_population,
    make_samples,
    make_seeds,
    run_analysis,
)

CHAINS = ("Cbaaa", "aaaaC", "aCCCC", "aaa.a", "aaaab")


def make_mixed_populations():
    rng = Random(0)
    return [
        row | {"drawn": rng.choice(["m", "weak"])}
        for seed in range(3)
        for row in make_population(
            *("".join(rng.choices("aabC.", k=2)) for _ in range(9)), seed=seed, model="mix"
        )
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    answers = [*make_seeds(make_chain, *CHAINS), *make_samples("aaaCCCaabbbb"), *make_mixed_populations()]
    return asyncio.run(run_analysis(build_run(tmp_path_factory.mktemp("stuck"), answers)))


def test_stuck_rate_counts_three_equal_incorrect_last_states(run):
    row = get_single_row(run, "metrics", method="self_refine", metric="stuck_rate")

    assert (row["value"], row["least"], row["most"]) == (1 / 5, 1 / 5, 2 / 5)
    assert run.result("trajectories").filter(method="self_refine")["stuck"].to_list() == [True, *[False] * 4]
    assert (
        get_single_row(run, "metrics", method="self_refine", metric="stuck_rate_independent")["value"]
        == 2 / 4
    )


def compute_memory(rows):
    """Compute memory from its definition, by enumerating pairs of answers."""
    rows = [row for row in rows if row["letter"] != "."]
    excess = maximum = 0
    for seed in {row["seed"] for row in rows}:
        own_rows = [row for row in rows if row["seed"] == seed]
        for previous_step, step in pairwise(sorted({row["step"] for row in own_rows})):
            previous = [row["letter"] for row in own_rows if row["step"] == previous_step]
            others = [row["letter"] for row in rows if row["step"] == step and row["seed"] != seed]
            for letter in (row["letter"] for row in own_rows if row["step"] == step and others):
                other = fmean(first == second for first in previous for second in others)
                excess += fmean(first == letter for first in previous) - other
                maximum += 1 - other
    return excess / maximum


def test_memory_matches_its_definition(run):
    populations = make_mixed_populations()
    cases = {
        ("self_refine", "memory"): make_seeds(make_chain, *CHAINS),
        ("rsa", "memory"): populations,
        ("rsa", "primary_memory"): [row for row in populations if row["drawn"] == "m"],
    }
    for (method, metric), rows in cases.items():
        assert get_single_row(run, "metrics", method=method, metric=metric)["value"] == pytest.approx(
            compute_memory(rows)
        )


def test_repeat_claim_is_bounded_over_missing_answers(run):
    claim = get_single_row(run, "claims", claim="repeat")

    # Of the 15 late pairs, 9 agree and 2 lack an answer. Of the 66 pairs of samples, 19 agree.
    expected = [(agreeing_count / 15 - 19 / 66) / (1 - 19 / 66) for agreeing_count in (9, 11)]
    assert [claim["least"], claim["most"]] == pytest.approx(expected)
