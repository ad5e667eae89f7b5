"""Stored keys do not change with the version of orjson or Python."""

from hashlib import blake2b

import pytest

from tests.pipeline.generation.helpers import (
    fail_requests_after,
    write_custom_method,
)
from tts_async.pipeline.generation import steps
from tts_async.utils.hashing import remove_exponent_signs, stable_hash


@pytest.mark.parametrize(
    ("value", "expected_json"),
    [
        ([0.7, 1.0, -0.0, 1e-5, 1.5e-7, 5e-324], "[0.7,1.0,-0.0,0.00001,1.5e-7,5e-324]"),
        ([1e15, 1e16, 1.5e300, float("nan")], "[1000000000000000.0,1e+16,1.5e+300,null]"),
        ({"b": 2**63, "a": (True, None)}, '{"a":[true,null],"b":9223372036854775808}'),
        ('é/"\n\x1f\x7f\u2028', '"é/\\"\\n\\u001f\x7f\u2028"'),
    ],
)
def test_hashed_json_is_pinned(value, expected_json):
    digest = blake2b(f"[{expected_json}]".encode(), digest_size=8).digest()
    assert stable_hash(value) == int.from_bytes(digest) >> 1


def test_exponent_signs_inside_strings_are_preserved():
    assert remove_exponent_signs(r'["1e+16 \" +\\",1e+16,1e-7]') == r'["1e+16 \" +\\",1e16,1e-7]'


async def test_step_keyed_by_older_orjson_is_reused(harness, monkeypatch):
    write_custom_method(harness, "return await turn.ask('critique', answer=await turn.once(str, 1e16))")
    fail_requests_after(harness, 1)
    encode_json = steps._encode_json
    with monkeypatch.context() as patch:
        patch.setattr(steps, "_encode_json", lambda value: encode_json(value).replace(b"[1e+16]", b"[1e16]"))
        assert (await harness.run_job()).run.open_table("steps").count_rows() == 1
    harness.server.script = lambda body: None
    run = (await harness.run_job()).run
    assert run.open_table("steps").count_rows() == 2  # One for each of states 2 and 3.


async def test_step_keyed_by_python_3_11_qualname_is_reused(harness, monkeypatch):
    write_custom_method(
        harness,
        "import os; step = lambda: 1\n"
        "        step.__qualname__ = os.environ['STEP_NAME']\n"
        "        return await turn.ask('critique', answer=await turn.once(step))",
    )
    monkeypatch.setenv("STEP_NAME", "Mine.advance.<locals>.<listcomp>.<lambda>")
    fail_requests_after(harness, 1)
    assert (await harness.run_job()).run.open_table("steps").count_rows() == 1
    monkeypatch.setenv("STEP_NAME", "Mine.advance.<locals>.<lambda>")
    harness.server.script = lambda body: None
    assert (await harness.run_job()).run.open_table("steps").count_rows() == 2
