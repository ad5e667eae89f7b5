from dataclasses import replace
from zlib import crc32

import polars as pl

from tts_async.messages import Message, ToolCall
from tts_async.store.message_packing import compute_checksum, pack_messages, unpack_messages

TOOL_CHAT = [
    Message("user", "Add 1 and 2."),
    Message("assistant", "", (ToolCall("a", "add", '{"x": 1}'),), '[{"data":"opaque"}]'),
    Message("tool", "3", tool_call_id="a"),
]


def test_plain_messages_keep_their_stored_form():
    messages = [Message("system", "Be brief."), Message("user", "Hello")]
    assert pack_messages(messages, ()) == '[["system",["Be brief."]],["user",["Hello"]]]'
    assert compute_checksum(messages) == crc32(b"Be brief.Hello")


def test_checksum_covers_tool_fields():
    _, assistant, result = TOOL_CHAT
    variants = [
        assistant,
        replace(assistant, tool_calls=(ToolCall("a", "add", '{"x": 2}'),)),
        replace(assistant, reasoning_details=None),
        result,
        replace(result, tool_call_id="b"),
    ]
    assert len({compute_checksum([message]) for message in variants}) == len(variants)


async def test_tool_messages_are_unpacked(harness):
    run = (await harness.run_job()).run
    row = {"messages": pack_messages(TOOL_CHAT, ()), "prompt_crc": compute_checksum(TOOL_CHAT)}
    assert unpack_messages(run, pl.DataFrame([row | {"benchmark": "p", "problem": "p0"}])) == [TOOL_CHAT]
