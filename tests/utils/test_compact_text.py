"""The memory-efficient representation of long replies."""

import asyncio
import tracemalloc
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tts_async import Reply
from tts_async.utils.compact_text import compact_text

LONG_TEXT = "√2 is irrational. " * 5000


@settings(derandomize=True, max_examples=30, database=None, deadline=None)
@given(st.lists(st.text(st.characters(), max_size=4), min_size=3, max_size=3))
def test_compact_text_round_trips(separators):
    text = LONG_TEXT.join(separators) + "\ud800"
    assert (
        str(compact_text(text, [compact_text(LONG_TEXT), "short", compact_text(LONG_TEXT + "other")])) == text
    )
    reply = replace(Reply(text, LONG_TEXT), score=1.0).with_notes(a="b")
    assert (reply.text, str(reply), reply.thinking) == (text, text, LONG_TEXT)
    assert reply == Reply(text, LONG_TEXT, score=1.0, notes={"a": "b"})


async def test_queued_calls_share_parent_texts(harness):
    harness.write_job(concurrency=1, experiment='method = "rsa"\nstates = 2\npopulation = 30')
    traced_bytes = []

    async def script(body):
        if len(harness.server.requests) == 31:
            await asyncio.sleep(0.05)  # Let the other slots queue their calls.
            traced_bytes.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()
        return f"{body['seed']} {LONG_TEXT}"

    def trace_and_respond(body):
        if len(harness.server.requests) == 1:
            tracemalloc.start()
        return script(body)

    harness.server.script = trace_and_respond
    assert (await harness.run_job()).incomplete_error is None
    assert traced_bytes[0] < 2 * 30 * len(LONG_TEXT)
    assert harness.server.requests[-1]["messages"][0]["content"].count(LONG_TEXT.strip()) == 3
