"""Keys, model draws and resumes of methods with concurrent branches."""

import asyncio
import json
import random
import shutil
from pathlib import Path

import polars as pl
import pytest

from tests.harness import get_prompt, make_error_response, read_answer_texts
from tests.pipeline.generation.helpers import (
    CONTEXT_OVERFLOW_MESSAGE,
    write_custom_method,
)
from tts_async.pipeline.generation import steps
from tts_async.pipeline.generation import turn as turn_module
from tts_async.utils.hashing import compute_call_key, stable_hash

DETERMINISTIC_METHODS = [
    *("Gather", "TaskGroups", "Background", "Nested"),
    *("AsCompleted", "SettingsAndSamples", "JoinedParents"),
]


def configure_methods(harness, names):
    shutil.copy(Path(__file__).with_name("branching_methods.py"), harness.directory / "mine.py")
    harness.write_job(
        experiment=f"method = {json.dumps([f'mine.py:{name}' for name in names])}",
        models='["mix"]',
        mix='policy = "mine.py:alternate_by_parents"',
        concurrency=64,
    )
    harness.edit_job("max_tokens = 100", "max_tokens = 100, guard = false")


def shuffle_arrivals(harness, seed, *, should_fail=lambda body: False, equal_drafts=False):
    generator = random.Random(seed)

    async def respond(body):
        await asyncio.sleep(generator.uniform(0, 0.03))
        if should_fail(body):
            return make_error_response(400, CONTEXT_OVERFLOW_MESSAGE)
        if equal_drafts and len(body["messages"]) == 1:
            return "Draft"
        return str(stable_hash(body))

    harness.server.script = respond


def is_aggregation(body):
    return "andidate" in body["messages"][0]["content"]


def read_calls(run):
    columns = ["key", "method", "step", "slot", "call", "drawn", "prompt_crc", "settings", "text"]
    return run.calls().select(columns).sort("key").collect().rows()


@pytest.mark.parametrize("equal_drafts", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_results_do_not_depend_on_arrival_order_or_resume(harness, equal_drafts):
    configure_methods(harness, DETERMINISTIC_METHODS)
    shuffle_arrivals(harness, 0, equal_drafts=equal_drafts)
    expected = await harness.run_job(out=harness.directory / "expected")
    assert expected.incomplete_error is None
    request_count = len(harness.server.requests)

    shuffle_arrivals(harness, 1, equal_drafts=equal_drafts, should_fail=lambda body: body["seed"] % 7 == 0)
    stored_count = len(read_calls((await harness.run_job()).run))
    assert request_count / 4 < stored_count < request_count
    shuffle_arrivals(harness, 2, equal_drafts=equal_drafts)
    resumed = (await harness.run_job()).run
    assert len(harness.server.requests) == request_count - stored_count
    assert read_calls(resumed) == read_calls(expected.run)
    assert read_answer_texts(resumed) == read_answer_texts(expected.run)


async def test_call_after_gather_inherits_branch_history(harness):
    configure_methods(harness, ["JoinedParents"])
    harness.write_problems(4)
    calls = (await harness.run_job()).run.calls().filter(step=2).collect()
    assert set(calls.filter(role="critique").select("call", "drawn").rows()) == {(1, "b")}
    assert set(calls.filter(role="aggregate").select("call", "drawn").rows()) == {(4, "a")}


async def test_key_after_gather_is_pinned(harness):
    configure_methods(harness, ["Gather"])
    calls = (await harness.run_job()).run.calls().filter(step=2, slot=0).collect()
    assert calls.filter(role="aggregate")["key"].to_list() == [7919733940517926514]


async def test_resume_reuses_steps_and_replies_of_branches(harness):
    configure_methods(harness, ["Steps", "WorkerPool"])
    shuffle_arrivals(harness, 0, should_fail=is_aggregation)
    step_count = (await harness.run_job()).run.open_table("steps").scan().collect().height
    shuffle_arrivals(harness, 1)
    resumed = await harness.run_job()
    assert resumed.incomplete_error is None
    assert list(map(is_aggregation, harness.server.requests)) == [True] * 4
    assert resumed.run.open_table("steps").scan().collect().height == step_count == 18


@pytest.mark.slow
async def test_step_with_reassigned_key_is_not_repeated(harness):
    configure_methods(harness, ["DelayedStep"])
    shuffle_arrivals(harness, 0, should_fail=lambda body: "first branch" in get_prompt(body))
    await harness.run_job()
    shuffle_arrivals(harness, 0, should_fail=is_aggregation)
    await harness.run_job()
    assert (await harness.run_job()).run.open_table("steps").count_rows() == 4


def use_arrival_order_keys(monkeypatch):
    """Key calls and steps as earlier releases did, with counters that all branches of a turn share."""
    turn_class = turn_module.MethodTurn
    send, run_step, sample = turn_class._send_call, steps._run_step, turn_class.sample

    def send_with_shared_count(turn, options, role, values, call_index, key, content_key, parents):
        call_index = turn.root_branch.count_event("any call") - 1
        content_key = turn._compute_content_key(options, role, values)
        position_key = compute_call_key(turn.trajectory.key, turn.step, turn.slot, call_index)
        key = position_key if turn.get_branch() is turn.root_branch else content_key
        return send(turn, options, role, values, call_index, key, content_key, sorted(turn.parents))

    def run_step_with_shared_count(turn, branch, content, *arguments):
        key = stable_hash(*content, turn.root_branch.count_event(("any step", content)))
        return run_step(turn, turn_module.Branch(key), content, *arguments)

    def sample_with_shared_count(turn, *arguments):
        with turn_module.current_branch.set(turn.root_branch):
            return sample(turn, *arguments)

    monkeypatch.setattr(turn_class, "sample", sample_with_shared_count)
    monkeypatch.setattr(turn_class, "_send_call", send_with_shared_count)
    monkeypatch.setattr(steps, "_run_step", run_step_with_shared_count)


@pytest.mark.slow
async def test_run_with_legacy_keys_resumes_without_repeated_requests(harness, monkeypatch):
    names = ["Gather", "TaskGroups", "Background", "Nested", "WorkerPool", "SampledPrompts"]
    configure_methods(harness, names)
    shuffle_arrivals(harness, 0, should_fail=is_aggregation)
    with monkeypatch.context() as patch:
        use_arrival_order_keys(patch)
        await harness.run_job()
    shuffle_arrivals(harness, 1)
    resumed = await harness.run_job()
    assert (resumed.incomplete_error, resumed.run.failures().height) == (None, 0)
    assert list(map(is_aggregation, harness.server.requests)) == [True] * 2 * len(names)
    assert resumed.run.calls().select(pl.col("key").is_unique().all()).collect().item()


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("model='a'", "model='b'", ("model-b", 1)),
        ("model='b'", "", ("model-a", 1)),
        ("temperature=0.5", "temperature=0.75", ("model-a", 0.75)),
    ],
)
async def test_changed_model_or_setting_invalidates_stored_reply(harness, before, after, expected):
    code = (
        "from tts_async import Method\n"
        "class Mine(Method):\n"
        "    async def advance(self, turn, previous):\n"
        "        reply = await turn.using({}).ask('answer')\n"
        "        return {}"
    )
    harness.write_job(experiment='method = "mine.py:Mine"\nstates = 2')
    (harness.directory / "mine.py").write_text(code.format(before, "reply.with_score(float(reply.text))"))
    await harness.run_job()
    (harness.directory / "mine.py").write_text(code.format(after, "reply"))
    assert (await harness.run_job()).incomplete_error is None
    assert [(body["model"], body["temperature"]) for body in harness.server.requests] == [expected]


async def test_stored_reply_is_not_reused_when_the_mix_draws_another_model(harness):
    harness.write_job(models='["mix"]', mix="weights = [1, 0]")
    write_custom_method(harness, "return float((await turn.using(model='b').ask('answer')).text)")
    await harness.run_job()
    write_custom_method(harness, "return await turn.ask('answer')")
    run = (await harness.run_job()).run
    assert run.answers().collect()["drawn"].to_list() == ["a"] * 3
