"""A small run with programs, scores, test results and a tool call."""

import orjson
import polars as pl

from tests.pipeline.report.sample_runs import MARKUP, make_analysed_run, make_job
from tts_async.messages import Message, ToolCall
from tts_async.store import message_packing
from tts_async.store.writer import RunWriter

PROGRAM_TEMPLATE = (
    'def solve(values):\n    """Costs $1 < $2 &amp; 2*3*4 <b>."""\n    return values[0] * {step}\n'
)
_TOOL_CALL = ToolCall("call_0", "python", '{"code": "print(1 < 2)"}')


def _make_call(answers, messages, role="revise", **columns):
    return answers.with_columns(
        stage=pl.lit("generate"),
        role=pl.lit(role),
        messages=pl.lit(message_packing.pack_messages(messages, [])),
        prompt_crc=message_packing.compute_checksum(messages),
        **columns,
    )


def _add_programs_and_calls(writer, answers):
    texts = [f"Try this:\n```python\n{PROGRAM_TEMPLATE.format(step=step)}```" for step in answers["step"]]
    answers = answers.with_columns(text=pl.Series(texts), call_key="key")
    question = Message("user", "Write it.")
    request = Message("assistant", "", (_TOOL_CALL,))
    result = Message("tool", f"True {MARKUP}", tool_call_id=_TOOL_CALL.id)
    tool_calls = pl.lit(orjson.dumps([_TOOL_CALL.to_dict()]).decode())
    summary_columns = {"key": pl.col("key") ^ 2, "call": 0, "text": pl.lit("So far.")}
    writer.extend("calls", _make_call(answers, [question], "cache_summary", **summary_columns))
    writer.extend(
        "calls",
        _make_call(
            answers, [question], key=pl.col("key") ^ 1, call=1, text=pl.lit(""), tool_calls=tool_calls
        ),
    )
    writer.extend("calls", _make_call(answers, [question, request, result], call=2))
    return answers


def make_code_run(directory):
    run = make_analysed_run(directory, make_job(["a"]), ids=["1"], before_analysis=_add_programs_and_calls)
    grades = run.open_table("grades").read()
    with RunWriter(run.directory) as writer:
        feedback = pl.lit(f"1 of 2 tests failed: {MARKUP}")
        writer.replace_table("grades", grades.with_columns(grade_score=-2.5, feedback=feedback))
    return run
