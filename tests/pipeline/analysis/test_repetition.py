import random

import pytest

from tests.pipeline.analysis.synthetic_runs import (
    build_run,
    get_counts,
    make_chain,
    make_population,
    make_samples,
    make_seeds,
    mark_imported,
    run_analysis,
)


def get_values(run, **filters):
    return dict(run.metrics().filter(True, **filters).select("metric", "value").iter_rows())


async def test_repeat_compares_second_half_with_independent_samples(tmp_path):
    # Agreeing pairs for W: 3 of 3 in aaa, 1 of 1 in C.C, and 1 of 3 in CCa. For B: 7 of 21. For I: 2 of 10.
    answers = [*make_seeds(make_chain, "xyzaaa", "xyzC.C", "xyzCCa"), *make_samples("aaCCb.")]
    # On problem q the samples always agree, so 1 − I is 0, and the chains agree less often.
    answers += [
        *make_seeds(make_chain, "aaaaab", "aaaaab", "aaaaab", problem="q"),
        *make_samples("aaa", problem="q"),
    ]
    metrics = get_values(await run_analysis(build_run(tmp_path, answers)), method="self_refine")
    assert metrics["repeat"] == pytest.approx((5 / 7 - 0.2 + 1 / 3 - 1) / 0.8)
    assert metrics["repeat_right"] == pytest.approx((2 / 7 - 0.1) / 0.8)
    assert metrics["repeat_wrong"] == pytest.approx(metrics["repeat"] - metrics["repeat_right"])
    assert metrics["repeat_one_seed"] == pytest.approx((5 / 7 - 7 / 21 + 1 / 3 - 5 / 9) / 0.8)


async def test_repeat_falls_back_to_first_states(tmp_path):
    answers = [*make_population("aabc", "aaaa", "aaab"), *make_chain("aaaa", model="weak")]
    run = await run_analysis(build_run(tmp_path, answers))
    assert get_values(run, method="rsa")["repeat"] == pytest.approx((3 / 4 - 1 / 6) / (5 / 6))
    assert "repeat" not in get_values(run, model="weak")


@pytest.mark.slow
@pytest.mark.parametrize("samples", ["", "CCaab"])
async def test_ending_on_agreement_or_success_does_not_bias_repeat(tmp_path, samples):
    rng, chains = random.Random(0), [""] * 400
    for seed in range(len(chains)):
        while not chains[seed].endswith(("C", "aaa", "bb")):
            chains[seed] += rng.choice("CCaab")
    # A second problem avoids the slower inference over seeds.
    answers = [*make_seeds(make_chain, *chains), *make_samples(samples), *make_chain("C", problem="q")]
    run = build_run(tmp_path, answers, group_by="final_answer", shuffles=0)
    run = await run_analysis(mark_imported(run))
    assert get_values(run, method="self_refine")["repeat"] == pytest.approx(0, abs=0.1)


async def test_repeat_uses_the_states_that_only_longer_chains_reach(tmp_path):
    answers = [*make_seeds(make_chain, "abcd", "abcdeffff", "abcdefgh" + "i" * 4), *make_samples("abcdefg")]
    run = await run_analysis(mark_imported(build_run(tmp_path, answers)))
    # The 4 common states have the weight 3, with W = I = 0. Each of the 13 late states has the weight 1 / 2.
    # The windows of the second chain are cd, de, def, eff and efff. The third continues to ghiii.
    within = (1 / 3 + 2 / 3 + 3 / 4) + (1 / 4 + 2 / 5 + 3 / 5)
    independent = (5 + 4 + 3 / 4 + 2 / 4 + 2 / 5 + 1 / 5) / 7
    assert get_values(run, method="self_refine")["repeat"] == pytest.approx(
        (within - independent) / (3 * 2 + 13 - independent)
    )
    assert run.result("trajectories").filter(method="self_refine")["stalled"].to_list() == [
        True,
        False,
        False,
    ]


async def test_escape_rates_depend_on_model_switch(tmp_path):
    models = "mmmwmmwmmm"
    answers = [
        row | {"drawn": "weak" if model == "w" else "m"}
        for row, model in zip(make_chain("aaabaaaaab", model="mix"), models, strict=True)
    ]
    metrics = get_counts(await run_analysis(build_run(tmp_path, answers)))
    assert (metrics["escape_after_switch"], metrics["escape_without_switch"]) == ((1, 2), (1, 2))
