"""Format the results of commands as text."""

import json
from collections.abc import Iterable
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

from tts_async.cli.terminal import format_cost, format_number, format_table
from tts_async.messages import ToolCall
from tts_async.utils.text import format_count, format_duration

if TYPE_CHECKING:
    from tts_async.commands.check import CheckResult
    from tts_async.commands.export import ExportResult
    from tts_async.commands.plan import Plan
    from tts_async.commands.show import TrajectoryDetails
    from tts_async.pipeline.report.summary import TerminalSummary
    from tts_async.pipeline.solution import Solution
    from tts_async.store.run import Run


def format_summary(summary: TerminalSummary, footer: str = "") -> str:
    sentences = [fill(sentence, 100, subsequent_indent="  ") for sentence in summary.sentences]
    blocks = ["\n".join(sentences), format_table(summary.table), "\n".join(summary.notes), footer]
    return "\n\n".join(filter(None, blocks))


def format_check_results(results: list[CheckResult]) -> str:
    lines = (f"{result.verdict:4}  {result.subject}: {result.message}" for result in results)
    return "\n".join(line.replace("\n", "\n      ") for line in lines)


def format_plan(plan: Plan) -> str:
    rows = [["stage", "model", "calls", "input tokens", "output tokens", "cost", "time", "reply lengths"]]
    for line in [*plan.lines, plan.total]:
        counts = map(format_number, (line.calls, line.input_tokens, line.output_tokens))
        basis = "" if line is plan.total else line.basis
        rows.append(
            [line.stage, line.model, *counts, format_cost(line.usd), format_duration(line.seconds), basis]
        )
    return "\n\n".join([*plan.preview, "\n".join([format_table(rows), *plan.notes])])


def format_grade_counts(run: Run) -> str:
    """Return a table of the number of answers in `run` by benchmark and grading outcome."""
    counts = run.answers().group_by("benchmark", "outcome").len().sort("benchmark", "outcome").collect()
    header = [
        "benchmark",
        "outcome",
        "stored answers (simulated)" if run.manifest.simulated else "stored answers",
    ]
    rows = [
        [benchmark, outcome or "pending", format_number(count)] for benchmark, outcome, count in counts.rows()
    ]
    return format_table([header, *rows])


def format_export_result(result: ExportResult, output_path: Path, *, calls: bool) -> str:
    noun = "call" if calls else "answer"
    rows = format_count(result.row_count, f"simulated {noun}" if result.simulated else noun)
    text = f"Wrote {rows} to {output_path}."
    if not result.skipped_count:
        return text
    skipped = format_count(result.skipped_count, "call" if calls else "trajectory")
    reason = "whose messages cannot be rebuilt" if calls else "with missing answers or an ungraded vote"
    return f"{text} Skipped {skipped} {reason}."


def format_trajectory(trajectory: TrajectoryDetails) -> str:
    """Return each answer of `trajectory` with the prompts and replies that produced it."""
    title = ", ".join(f"{column} {value}" for column, value in trajectory.labels.items() if value != "")
    blocks = [title + (" (simulated)" if trajectory.simulated else "")]
    for answer in trajectory.answers:
        blocks.append(_format_answer_heading(answer))
        calls = _select_rows_of_answer(trajectory.calls, answer)
        blocks += [block for call in calls for block in _format_call(call)]
        steps = _select_rows_of_answer(trajectory.steps, answer)
        blocks += [f"----- step ({step['name']})\n{step['result']}" for step in steps]
        # Print the answer separately only if none of the replies above is its text.
        if not any(call["text"] == answer["text"] for call in calls):
            blocks += [f"----- thinking\n{answer['thinking']}"] if answer["thinking"] else []
            blocks.append(f"----- answer\n{answer['text']}")
    answered_slots = {(answer["step"], answer["slot"]) for answer in trajectory.answers}
    other_calls = [call for call in trajectory.calls if (call["step"], call["slot"]) not in answered_slots]
    if other_calls:
        blocks.append("===== calls that led to no answer")
        blocks += [block for call in other_calls for block in _format_call(call)]
    return "\n\n".join(blocks)


def _format_answer_heading(answer: dict[str, Any]) -> str:
    parts = [f"state {answer['step']}", f"slot {answer['slot']}"]
    parts += [f"parents {answer['parents']}"] if answer["parents"] else []
    parts += [f"final answer {answer['final']}"] if answer["final"] else []
    parts += [f"score {answer['score']:.4g}"] if answer["score"] is not None else []
    parts += [answer["outcome"]] if answer["outcome"] else []
    return f"===== {', '.join(parts)}"


def _select_rows_of_answer(rows: list[dict[str, Any]], answer: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in rows if (row["step"], row["slot"]) == (answer["step"], answer["slot"])]


def _format_call(call: dict[str, Any]) -> list[str]:
    """Return text blocks for the earlier messages, the prompt, the thinking and the reply of `call`."""
    if call["messages"] is None:
        blocks = [f"----- prompt ({call['role']}): not stored, and it could not be rebuilt as it was sent"]
    else:
        *history, prompt = call["messages"]
        blocks = [
            f"----- {message.role}\n{message.content}{_format_tool_calls(message.tool_calls)}"
            for message in history
        ]
        title = {"tool": "tool result", "assistant": "assistant"}.get(prompt.role, "prompt")
        blocks.append(f"----- {title} ({call['role']})\n{prompt.content}")
    blocks += [f"----- thinking\n{call['thinking']}"] if call["thinking"] else []
    tool_calls = map(ToolCall.from_dict, json.loads(call["tool_calls"] or "[]"))
    heading = f"----- reply ({call['drawn']}, {call['finish_reason']})"
    return [*blocks, f"{heading}\n{call['text']}{_format_tool_calls(tool_calls)}"]


def _format_tool_calls(calls: Iterable[ToolCall]) -> str:
    return "".join(f"\ncalls {call.name}({call.arguments})" for call in calls)


def format_solution(solution: Solution) -> str:
    """Return the text of `solution`, its final answer, the votes for each final answer, and the cost."""
    rows = [["final answer", f"state {solution.state}", "all states"]]
    rows += [
        [support.answer or "(none given)", format_number(support.votes), format_number(support.all_states)]
        for support in solution.support
    ]
    qualifiers = (" (simulated)" if solution.simulated else "") + (" so far" if solution.incomplete else "")
    usage = [
        "unknown" if solution.usd is None else format_cost(solution.usd),
        format_count(solution.calls, "call"),
    ]
    if solution.output_tokens is not None:
        usage.append(format_count(solution.output_tokens, "output token"))
    return "\n\n".join(
        [
            solution.text or "",
            f"Answer{qualifiers}: {solution.answer or '(none given)'}",
            format_table(rows),
            f"Cost: {', '.join(usage)}.",
        ]
    )
