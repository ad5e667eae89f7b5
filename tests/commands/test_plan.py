import re

import pytest
from aiohttp import web

from tests.harness import PRICE_SETTING
from tts_async.cli.formatting import format_plan
from tts_async.commands.plan import plan_job
from tts_async.commands.sample_size import TargetGain
from tts_async.config.loader import load_job
from tts_async.errors import InputError


def estimate_job(harness, pilot=None, gain=None):
    return plan_job(load_job(harness.job_path), pilot, gain)


async def test_thinking_in_summary_prompt_is_counted(harness):
    harness.write_job(experiment='method = "reasoning_cache"\nstates = 2')
    harness.edit_job("max_tokens = 100", "max_tokens = 40000")
    input_tokens = (await estimate_job(harness)).total.input_tokens
    harness.edit_job("40000", '40000, reasoning_effort = "high"')
    # Of 10,000 tokens, 7,500 are now thinking, which is in the summary's prompt but not in the next answer's.
    assert (await estimate_job(harness)).total.input_tokens == pytest.approx(input_tokens - 7500)


@pytest.mark.parametrize(("embedder", "is_listed"), [("minilm", True), ("words", False)])
async def test_local_embedder_is_listed_only_if_slow(harness, embedder, is_listed):
    harness.write_job(seeds=1000, analysis=f'local_embedder = "{embedder}"')
    harness.edit_job("max_tokens = 100", "max_tokens = 10000" if is_listed else "max_tokens = 1000")
    harness.write_problems(100 if is_listed else 1)
    assert ("(this machine)" in format_plan(await estimate_job(harness))) == is_listed


async def test_truncated_pilot_is_not_labelled_measured(harness):
    choice = {"message": {"content": "So"}, "finish_reason": "length"}
    truncated = {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 100}}
    harness.write_job(models='["a", "b"]')
    harness.server.script = lambda body: web.json_response(truncated) if body["model"] == "model-a" else None
    await harness.run_job()
    harness.edit_job("max_tokens = 100", "max_tokens = 900")
    plan = await estimate_job(harness, harness.run_directory)
    assert [line.basis for line in plan.lines] == ["truncated", "measured"]
    assert "100% of a's replies at 100 tokens. With max_tokens = 900, its estimates are lower" in format_plan(
        plan
    )


async def test_unknown_grader_is_rejected(harness):
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "maths"')
    with pytest.raises(InputError, match=r"benchmarks\.p\.grader"):
        await estimate_job(harness)


@pytest.mark.slow
async def test_pilot_gives_sample_size_for_gain(harness):
    harness.write_problems(12)
    harness.write_job(models='["a", "mix"]', seeds=3, experiment='method = "direct"')
    with pytest.raises(InputError, match="requires a pilot"):
        await estimate_job(harness, None, TargetGain(5))
    await harness.run_job("analyze")
    sizes = []
    for gain in TargetGain(10), TargetGain(5, ("mix", "a")):
        text = format_plan(await estimate_job(harness, harness.run_directory, gain))
        match = re.search(r"between mix and a .* cheapest job has ([\d,]+) problems and (\d+) seed", text)
        sizes.append(int(match[1].replace(",", "")) * int(match[2]))
        assert "job's 12 problems" in text
    assert sizes[1] == pytest.approx(4 * sizes[0], rel=0.15)
    with pytest.raises(InputError, match="in percentage points"):
        await estimate_job(harness, harness.run_directory, TargetGain(0.05))


async def test_pilot_predicts_calls_and_cost(harness):
    harness.write_job(price=PRICE_SETTING, models='["a", "mix"]', seeds=3)
    await harness.run_job()
    harness.write_problems(10)
    assumed = await estimate_job(harness)
    measured = await estimate_job(harness, harness.run_directory)
    calls = (await harness.run_job()).run.calls().collect()
    assert assumed.total.calls == measured.total.calls == calls.height == 300
    assert (assumed.total.measured, measured.total.measured) == (False, True)
    assert measured.total.usd == pytest.approx(calls["cost"].sum())


def write_method(harness, start, advance='return await turn.ask("answer")'):
    (harness.directory / "custom.py").write_text(f"""
from tts_async import Method, Reply

class Custom(Method):
    async def start(self, turn):
        {start}

    async def advance(self, turn, previous):
        await previous[0]
        {advance}
""")
    harness.write_job(price=PRICE_SETTING, experiment='method = "custom.py:Custom"\nstates = 6')


async def test_first_answer_from_once_is_planned(harness):
    write_method(harness, "return Reply(await turn.once(str, 7))")
    plan = await estimate_job(harness)
    await harness.run_job()
    assert plan.total.calls == len(harness.server.requests) == 5
    assert plan.total.usd > 0


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ('return [await turn.ask("answer") for _ in await turn.once(list, "ab")][0]', "loops over a result"),
        ('int((await turn.ask("answer")).text)', "line 6: ValueError"),
        ('first, second = turn.final(await turn.ask("answer")) and None', "line 6: TypeError"),
        ('while "Done" not in (await turn.ask("answer")).text: pass', "limit of 100 calls"),
    ],
)
async def test_unobservable_calls_make_cost_unknown(harness, start, cause):
    write_method(harness, start)
    plan = await estimate_job(harness)
    assert plan.total.usd is None
    assert plan.notes[0].startswith("The total is unknown, but at least $")
    assert cause in plan.notes[1]


async def test_model_of_last_state_is_planned(harness):
    advance = 'return await turn.using(model="b" if turn.step == 6 else None).ask("answer")'
    write_method(harness, 'return await turn.ask("answer")', advance)
    harness.edit_job("states = 6", "states = 6\ntemperature = [1, 0.5]")
    plan = await estimate_job(harness)
    assert {line.model: line.calls for line in plan.lines} == pytest.approx({"a": 5, "a@t0.5": 5, "b": 2})
