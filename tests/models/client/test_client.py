import json

import pytest

from tests.harness import PRICE_SETTING
from tts_async.config.loader import load_job
from tts_async.messages import Message, ToolCall
from tts_async.models.client.budget import Budget, discard_row
from tts_async.models.client.call import Request
from tts_async.models.client.client import open_client
from tts_async.models.types import RequestAborted


async def test_client_enforces_budget_without_run_directory(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.012")
    tables, messages = [], [Message("system", "Be brief."), Message("user", "Hello")]
    request = Request(key=1, stage="generate", role="answer", model="a", messages=lambda: messages)
    async with open_client(
        load_job(harness.job_path), sink=lambda table, row: tables.append(table)
    ) as client:
        assert "\\boxed" in (await client.chat(request)).text
        with pytest.raises(RequestAborted):
            await client.chat(request)
    expected = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert [body["messages"] for body in harness.server.requests] == [expected]
    assert tables == ["reservations", "calls"]
    assert client.budget.spent_usd == 0.005
    assert not harness.run_directory.exists()


def make_request(key):
    return Request(
        key=key, stage="generate", role="answer", model="a", messages=lambda: [Message("user", "Hi")]
    )


async def test_child_client_spends_parent_budget_and_stops_alone(harness):
    harness.write_job(price=PRICE_SETTING, top="budget_usd = 0.017")
    async with open_client(load_job(harness.job_path)) as client:
        first, second = (
            client.create_child(Budget(1, parent=client.budget), discard_row, stores_messages=False)
            for _ in range(2)
        )
        await first.chat(make_request(1))
        first.stop()
        await second.chat(make_request(2))
        with pytest.raises(RequestAborted):
            await second.chat(make_request(3))
    assert [budget.spent_usd for budget in (first.budget, second.budget, client.budget)] == [
        0.005,
        0.005,
        0.01,
    ]
    assert second.budget.parent_refused
    assert second.budget.reserved_usd == client.budget.reserved_usd == 0


async def test_tool_calls_and_tool_results_are_recorded(harness):
    harness.edit_job("max_tokens", 'prompt_suffix = "!", max_tokens')
    tool_call, details, rows = ToolCall("a", "add", "{}"), [{"data": "opaque"}], []
    harness.server.script = lambda body: {"tool_calls": [tool_call.to_dict()], "reasoning_details": details}
    messages = [
        Message("user", "Add"),
        Message("assistant", "", (tool_call,)),
        Message("tool", "3", tool_call_id="a"),
    ]
    tools = [{"type": "function", "function": {"name": "add"}}]
    request = Request(
        key=1, stage="generate", role="answer", model="a", messages=lambda: messages, tools=tools
    )
    async with open_client(load_job(harness.job_path), sink=lambda _, row: rows.append(row)) as client:
        await client.chat(request)
    [row], [body] = rows, harness.server.requests
    assert json.loads(row["tool_calls"]) == [tool_call.to_dict()]
    assert json.loads(row["reasoning_details"]) == details
    assert json.loads(row["messages"])[-1] == ["tool", ["3"], {"tool_call_id": "a"}]
    assert [message["content"] for message in body["messages"]] == ["Add!", "", "3"]
