"""The rules of `stop = "agreement"`, and their effect on generation, analysis and the budget."""

import asyncio
from itertools import product

import polars as pl
import pytest

from tests.harness import PRICE_SETTING, make_error_response
from tests.pipeline.generation.helpers import (
    CONTEXT_OVERFLOW_MESSAGE,
)
from tts_async import InputError
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job
from tts_async.methods.stopping_rules import compute_wave_ends, has_converged, is_vote_decided
from tts_async.pipeline.report import contents
from tts_async.pipeline.report.results import Results
from tts_async.utils.hashing import compute_call_key, compute_trajectory_key

STOP_SETTING = 'stop = "agreement"\n'


def parse_votes(text):
    """Return one vote per character of `text`. A `-` is a reply without a final answer."""
    return [None if character == "-" else character for character in text]


def script_final_answers(harness, finals, *, delayed=(), failing=()):
    """Make the server reply with `finals[index]` for the answer at `index` of each trajectory.

    `delayed` and `failing` are indices too. Returns a function that lists the requested indices.
    """
    index_by_seed = {}
    for experiment, problem_index in product(load_job(harness.job_path).experiments, range(40)):
        trajectory_key = compute_trajectory_key(*experiment.label, f"p{problem_index}", 0)
        for index, call_index in product(range(experiment.states * experiment.population), range(2)):
            step, slot = divmod(index, experiment.population)
            index_by_seed[compute_call_key(trajectory_key, step + 1, slot, call_index) % 2**31] = index

    async def respond(body):
        index = index_by_seed[body["seed"]]
        await asyncio.sleep(0.05 * (index in delayed))
        if index in failing:
            return make_error_response(400, CONTEXT_OVERFLOW_MESSAGE)
        final = finals[min(index, len(finals) - 1)]
        return "No idea" if final == "-" else f"\\boxed{{{final}}}"

    harness.server.script = respond
    return lambda: sorted(index_by_seed[body["seed"]] for body in harness.server.requests)


@pytest.mark.parametrize(
    ("finals", "ends"),
    [
        ("1" * 60, [3]),
        ("121" + "1" * 57, [3, 5]),
        ("11" + "-" * 58, [3, 4, 5, 6, 7, 8, 9]),
        ("abcdefghijklmnopqrstuvwxyzABCDEFGHIJ", [3, 6, 9, *range(12, 31, 2), 33]),
        ("12", [2]),
    ],
)
def test_wave_ends(finals, ends):
    assert compute_wave_ends(parse_votes(finals)) == ends


def test_last_wave_ends_at_first_decision():
    for finals in product(("1", "2", None), repeat=8):
        counts = ((finals[:n].count("1"), finals[:n].count("2"), n) for n in range(1, 9))
        first_decision = next((n for *votes, n in counts if is_vote_decided(max(votes), min(votes), n)), 8)
        assert compute_wave_ends(finals)[-1] == first_decision


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        *(("1 1 1", False), ("2 1 1 1 1", True), ("1 1 - 1 1", False), ("- - - -", False)),
        *(("11 11", True), ("111111111112", True), ("111111111111 111111111122", False)),
    ],
)
def test_convergence_rule(states, expected):
    assert has_converged(list(map(parse_votes, states.split()))) == expected


@pytest.mark.slow
async def test_vote_uses_position_order_and_canonical_forms(harness):
    harness.write_job(experiment=STOP_SETTING + 'method = "parallel"')
    get_requested_indices = script_final_answers(
        harness, ["0.5", "7", "1/2", "\\frac{2}{4}", "\\frac12", "7"], delayed=[1]
    )
    result = await harness.run_job()
    assert (result.incomplete_error, get_requested_indices()) == (None, [0, 1, 2, 3, 4])
    assert result.run.read_plan().select("variant", "answers", "ended").rows() == [
        ("stop=agreement", 5, True)
    ]
    assert ((await harness.run_job()).incomplete_error, get_requested_indices()) == (None, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "finals", "failing", "first_indices", "resumed_indices"),
    [
        ('method = "parallel"', "12111", 4, [0, 1, 2, 3, 4], [4]),
        ('method = "parallel"', "12111", 0, [0, 1, 2], [0, 3, 4]),
        ('method = "self_refine"', "21111", 4, [0, 1, 1, 2, 2, 3, 3, 4], [4, 4]),
        ('method = "rsa"\npopulation = 4', "121111213333", 5, [*range(8)], [5, 8, 9, 10, 11]),
    ],
)
async def test_resume_after_failed_wave_stops_at_same_point(
    harness, experiment, finals, failing, first_indices, resumed_indices
):
    harness.write_job(experiment=STOP_SETTING + experiment)
    get_requested_indices = script_final_answers(harness, finals, failing=[failing])
    assert ((await harness.run_job()).incomplete_error.exit_code, get_requested_indices()) == (
        3,
        first_indices,
    )
    get_requested_indices = script_final_answers(harness, finals)
    result = await harness.run_job()
    assert (result.incomplete_error, get_requested_indices()) == (None, resumed_indices)
    assert result.run.read_plan()["answers"].item() == len(finals)

    # Simulate a kill between storing the last answer and storing the end of the trajectory.
    for part in (harness.run_directory / "ends").iterdir():
        part.unlink()
    result = await harness.run_job()
    assert (result.incomplete_error, get_requested_indices()) == (None, [])
    assert result.run.read_plan()["answers"].item() == len(finals)


async def test_larger_population_extends_only_undecided_votes(harness):
    harness.write_job(experiment=STOP_SETTING + 'method = "parallel"\npopulation = 4')
    script_final_answers(harness, "12111")
    await harness.run_job()
    for population, new_indices in ((20, [4]), (60, [])):
        harness.write_job(experiment=STOP_SETTING + f'method = "parallel"\npopulation = {population}')
        get_requested_indices = script_final_answers(harness, "12111")
        assert ((await harness.run_job()).incomplete_error, get_requested_indices()) == (None, new_indices)


@pytest.mark.slow
async def test_analysis_predicts_savings_and_excludes_stopped_experiments(harness):
    tables = (
        f'{stop}method = "{method}"\n{size} = 10'
        for stop in ("", STOP_SETTING)
        for method, size in (("parallel", "population"), ("self_refine", "states"))
    )
    harness.write_job(experiment='\n[[experiments]]\nbenchmarks = "p"\nmodels = "a"\n'.join(tables))
    harness.write_problems(2)
    script_final_answers(harness, "2222111111")  # The early answers agree but are incorrect.
    run = (await harness.run_job("analyze")).run

    def read_metrics(method, variant):
        return dict(run.metrics().filter(method=method, variant=variant).select("metric", "value").rows())

    for method, answers, tokens in (("parallel", 0.7, 0.7), ("self_refine", 0.6, 12 / 19)):
        full, stopped = read_metrics(method, ""), read_metrics(method, "stop=agreement")
        assert (full["stop_answers_saved"], full["stop_tokens_saved"]) == pytest.approx((answers, tokens))
        assert (full["accuracy"], full["stop_accuracy_change"], full["stop_coverage_change"]) == (1, -1, -1)
        assert stopped == {"accuracy": 0, "coverage": 0, "lone_verdict": 0, "stop_answers_saved": answers}
    assert [experiment.variant for experiment in run.manifest.job.experiments if experiment.independent] == [
        ""
    ]
    assert run.result("comparisons").filter((pl.col("variant") + pl.col("other_variant")) != "").is_empty()
    assert run.result("curves").filter(curve="pass_at_k")["variant"].unique().to_list() == [""]
    row = contents.TABLE_BUILDERS["stopping"](Results(run), None).rows[0]
    assert (row["stop_tokens_saved"].text, row["stop_accuracy_change"].text) == ("70.0", "−100.0")
    notes = (await plan_job(load_job(harness.job_path), harness.run_directory)).notes
    assert any("full length" in note and "made 35% of their answers" in note for note in notes)


async def test_saved_budget_admits_more_problems(harness):
    harness.write_problems(40)
    # A problem costs $0.10 at full length, and $0.015 with early stopping.
    harness.write_job(
        experiment=STOP_SETTING + 'method = "parallel"\npopulation = 20',
        price=PRICE_SETTING,
        top="budget_usd = 0.8",
    )
    script_final_answers(harness, "1")
    assert ((await harness.run_job()).incomplete_error, len(harness.server.requests)) == (None, 120)


@pytest.mark.parametrize("experiment", ['method = "direct"', 'method = "rsa"\nstates = 1'])
def test_stop_is_rejected_for_single_state(harness, experiment):
    harness.write_job(experiment=STOP_SETTING + experiment)
    with pytest.raises(InputError, match=r"experiments\[0\].stop: .* nothing to stop"):
        load_job(harness.job_path)
