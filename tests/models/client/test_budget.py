import asyncio
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from random import Random

import polars as pl
import pytest
from aiohttp import web

from benchmarks.budget import draw_trial, run_trial, summarize_outcomes
from benchmarks.mock_provider import PROVIDER_KINDS
from tests.harness import PRICE_SETTING, get_prompt, make_error_response, wait_until
from tts_async.commands.merge import merge_runs
from tts_async.config.loader import load_job
from tts_async.config.shard import Shard
from tts_async.errors import InputError
from tts_async.models.client.budget import Budget
from tts_async.models.pool import retries
from tts_async.models.types import RequestAborted
from tts_async.pipeline.generation.admission import compute_mean_reservation
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs
from tts_async.store.run import Run
from tts_async.store.writer import RunWriter

CALL_USD, RESERVATION_USD = 0.005, 0.01


async def test_half_budget_completes_half_the_problems(harness):
    harness.write_problems(40)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.5")
    result = await harness.run_job()
    assert "budget_usd" in str(result.incomplete_error)
    assert len(harness.server.requests) * CALL_USD <= 0.5
    answer_counts = result.run.answers().group_by("problem").len().collect()["len"]
    assert set(answer_counts) == {3}
    assert 18 <= len(answer_counts) <= 20

    first_request_count = len(harness.server.requests)
    await harness.run_job()
    assert harness.server.requests == []
    harness.write_job(top="budget_usd = 1.02")
    assert (await harness.run_job()).incomplete_error is None
    assert first_request_count + len(harness.server.requests) == 200


@pytest.mark.slow
@pytest.mark.parametrize("judge_sees", ["whole_reply", "final_answer"])
async def test_generation_leaves_budget_for_judge(harness, judge_sees):
    harness.write_problems(30)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.6")
    harness.edit_job(
        '"problems.jsonl"', f'"problems.jsonl"\ngrader = "judge"\njudge = "b"\njudge_sees = "{judge_sees}"'
    )
    harness.server.script = lambda body: None if body["model"] == "model-b" else f"\\boxed{{{body['seed']}}}"
    result = await harness.run_job("grade")
    assert len(harness.server.requests) * CALL_USD <= 0.6
    answers = result.run.answers().collect()
    assert answers.height >= 27
    assert "pending" not in answers["outcome"]


async def test_reservations_never_exceed_budget(harness):
    harness.write_job(
        price=PRICE_SETTING, top="budget_usd = 0.055", experiment='method = "parallel"\npopulation = 50'
    )
    request_counts = []

    async def script(body):
        await asyncio.sleep(0.05)
        request_counts.append(len(harness.server.requests))
        choice = {"message": {"content": "x"}, "finish_reason": "length"}
        return web.json_response(
            {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 100}}
        )

    harness.server.script = script
    assert (await harness.run_job()).incomplete_error.exit_code == 3
    assert max(request_counts) == len(harness.server.requests) == 5


async def test_only_response_without_usage_is_unconfirmed(harness):
    harness.write_job(
        price=PRICE_SETTING, top="budget_usd = 1", experiment='method = "parallel"\npopulation = 2'
    )
    responses = iter(
        [
            make_error_response(400, "bad"),
            web.json_response({"choices": [{"message": {"content": "x"}, "finish_reason": "stop"}]}),
        ]
    )
    harness.server.script = lambda body: next(responses)
    await harness.run_job()
    spend = json.loads((harness.run_directory / "status.json").read_text())["spend"]
    assert (spend["usd"], spend["unconfirmed_usd"]) == (0, pytest.approx(RESERVATION_USD))


@pytest.mark.slow
async def test_open_reservations_count_as_spent_after_kill(harness):
    harness.write_job(
        price=PRICE_SETTING, top="budget_usd = 0.17", experiment='method = "parallel"\npopulation = 40'
    )
    harness.server.script = lambda body: asyncio.sleep(60)
    process = harness.start_command("generate", harness.job_path, "--out", harness.run_directory)
    wait_until(lambda: len(harness.server.requests) == 4)
    process.kill()
    process.communicate()
    status = json.loads(harness.run_command("status", harness.run_directory, "--json").stdout)
    assert (status["state"], status["spend"]["unconfirmed_usd"]) == (
        "stopped",
        pytest.approx(4 * RESERVATION_USD),
    )

    harness.server.script = lambda body: None
    assert (await harness.run_job()).incomplete_error.exit_code == 3
    assert 0.17 * 2 / 3 <= len(harness.server.requests) * CALL_USD <= 0.17 - 4 * RESERVATION_USD


async def test_unpriced_calls_count_against_later_budget(harness):
    run = (await harness.run_job()).run
    assert run.calls().select(pl.col("cost").is_null().all()).collect().item()
    harness.write_job(price=PRICE_SETTING, top=f"budget_usd = {5 * CALL_USD + 0.001}", seeds=2)
    await harness.run_job()
    assert harness.server.requests == []


async def test_added_model_is_measured_before_refusal(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.06")
    await harness.run_job()
    harness.write_job(models='["a", "b"]')
    assert (await harness.run_job()).incomplete_error is None
    assert len(harness.server.requests) == 5


@pytest.mark.slow
@pytest.mark.parametrize("cost", [RESERVATION_USD, 2 * RESERVATION_USD])
async def test_correction_that_equals_another_row_survives_recovery_and_merge(harness, cost):
    await harness.run_job()
    with RunWriter(harness.run_directory) as writer:
        writer.append("reservations", {"key": 1, "usd": RESERVATION_USD})
        writer.append("reservations", {"key": 1, "usd": 0.0, "drawn": "a", "call_id": "gen-1"})
        writer.append(
            "reservations", {"key": 1, "usd": cost - RESERVATION_USD, "drawn": "a", "confirmed": True}
        )
    (harness.run_directory / ".writing").touch()  # As after a kill.
    await harness.run_job()
    merge_runs([harness.run_directory], harness.directory / "merged")
    rows = Run(harness.directory / "merged").read_open_reservations().select("usd", "confirmed").rows()
    assert rows == [(pytest.approx(cost), True)]


@pytest.mark.parametrize("seed", range(20))
async def test_random_calls_keep_both_budget_rules(seed):
    rng, budget, bills, at_risk = Random(seed), Budget(100), [], {}

    async def make_calls():
        with suppress(RequestAborted):
            while True:
                reservation = await budget.reserve(rng.uniform(0.1, 5))
                bills.append(cost := reservation.usd * rng.choice([1, rng.random() ** 4]))
                at_risk[reservation.key] = reservation.usd
                assert len(at_risk) == 1 or sum(at_risk.values()) <= budget.remaining_usd / 4
                if rng.random() < 0.3:
                    budget.mark_recoverable(reservation)
                    del at_risk[reservation.key]
                for _ in range(rng.randrange(20)):
                    await asyncio.sleep(0)
                at_risk.pop(reservation.key, None)
                budget.settle(reservation, cost if rng.random() < 0.98 else None)

    await asyncio.gather(*(make_calls() for _ in range(30)))
    assert sum(bills) <= 100 and budget.remaining_usd < 5


@pytest.mark.slow
async def test_merged_run_and_its_shards_cannot_spend_the_same_budget(harness):
    async def run_shard(number):
        inputs = replace(read_inputs(load_job(harness.job_path)), shard=Shard(number, 2))
        return await run_job(inputs, shards[number - 1], "generate")

    harness.write_problems(40)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.1")
    shards = [harness.directory / name for name in ("first", "second")]
    await run_shard(1)
    merge_runs(shards[:1], harness.run_directory)
    with pytest.raises(InputError, match="other shards hold the rest"):
        await harness.run_job()
    await run_shard(2)
    merge_runs(shards, harness.run_directory)
    harness.write_job(top="budget_usd = 0.2")
    await run_shard(1)
    assert "has run since it was merged" in str((await harness.run_job()).incomplete_error)
    assert harness.server.requests == []
    merge_runs(shards, harness.run_directory)
    await harness.run_job()
    request_count = len(harness.server.requests)
    assert "which has since used its budget" in str((await run_shard(2)).incomplete_error)
    assert len(harness.server.requests) == request_count > 0


async def test_merged_copy_closes_the_original_shard(harness):
    async def run_shard(number):
        inputs = replace(read_inputs(load_job(harness.job_path)), shard=Shard(number, 2))
        return await run_job(inputs, harness.directory / f"shard {number}", "generate")

    harness.write_problems(40)
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.1")
    copies = []
    for number in 1, 2:
        await run_shard(number)
        copies.append(shutil.copytree(harness.directory / f"shard {number}", harness.directory / f"{number}"))
    shutil.rmtree(harness.directory / "shard 2")
    await run_shard(2)  # An unrelated run now has that path.
    merge_runs(copies, harness.run_directory)
    harness.write_job(top="budget_usd = 0.2")
    await harness.run_job()
    assert "which has since used its budget" in str((await run_shard(1)).incomplete_error)
    assert not (harness.directory / "shard 2" / "closed.txt").exists()


@pytest.mark.parametrize("status", [408, 504])
async def test_problem_that_always_times_out_leaves_the_budget_to_the_others(harness, monkeypatch, status):
    monkeypatch.setattr(retries, "_compute_backoff", lambda *_: 0.01)
    harness.write_problems(8)
    harness.write_job(
        price=PRICE_SETTING, top="budget_usd = 2", experiment='method = "parallel"\npopulation = 30'
    )

    def script(body):
        is_failing = get_prompt(body) == get_prompt(harness.server.requests[0])
        return make_error_response(status, "Timed out") if is_failing else None

    harness.server.script = script
    run = (await harness.run_job()).run
    assert run.answers().collect().height == 7 * 30
    assert run.read_open_reservations()["usd"].sum() <= 2 * 0.15


async def test_problem_recovers_after_its_calls_in_flight_are_written_off(harness, monkeypatch):
    monkeypatch.setattr(retries, "_compute_backoff", lambda *_: 0.01)
    harness.write_job(
        price=PRICE_SETTING, top="budget_usd = 1", experiment='method = "parallel"\npopulation = 16'
    )
    all_in_flight = asyncio.Barrier(16)

    async def time_out_first_attempts(body):
        if len(harness.server.requests) <= all_in_flight.parties:
            await asyncio.wait_for(all_in_flight.wait(), 30)
            return make_error_response(408, "Timed out")
        return None

    harness.server.script = time_out_first_attempts
    assert (await harness.run_job()).incomplete_error is None
    assert len(harness.server.requests) == 32


async def test_plan_reserves_fourfold_on_unlisted_server(harness):
    harness.write_job(price=PRICE_SETTING)
    unlisted_usd = compute_mean_reservation(load_job(harness.job_path))
    harness.edit_job("max_concurrency", 'dialect = "vllm"\nmax_concurrency')
    assert unlisted_usd == pytest.approx(4 * compute_mean_reservation(load_job(harness.job_path)))


@pytest.mark.slow
async def test_bill_stays_within_budget_on_random_providers(tmp_path):
    outcomes = [
        await run_trial(draw_trial(seed), tmp_path / str(seed)) for seed in range(len(PROVIDER_KINDS))
    ]
    assert [row for row in summarize_outcomes(outcomes) if "MISSED" in row[-1]] == []
