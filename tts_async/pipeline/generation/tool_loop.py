"""The tool loop: requests alternate with the tool calls that they return, until a reply has none."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from tts_async.messages import Message
from tts_async.methods.method import Reply
from tts_async.models.client.call import Request
from tts_async.models.responses import repair_surrogates
from tts_async.pipeline.generation.chat import Chat
from tts_async.pipeline.generation.steps import journal_step
from tts_async.pipeline.generation.tools import Tool
from tts_async.utils.redaction import redact_text

if TYPE_CHECKING:
    from tts_async.pipeline.generation.turn import MethodTurn

MAX_RESULT_CHARACTERS = 16_000


async def run_tool_loop(turn: MethodTurn, request: Request, chat: Chat, tools: Mapping[str, Tool]) -> Reply:
    """Send `chat` with `tools`, run the tool calls of each reply in order, and return the last reply.

    `request` is the first request. After `max_tool_rounds` rounds, a last request forbids tool calls. If the
    model still makes one, its reply counts as truncated.
    """
    model = turn.trajectory.prepared.models[request.model]
    remaining_rounds = cast(int, request.settings.get("max_tool_rounds", model.max_tool_rounds))
    request.tools = definitions = [tool.definition for tool in tools.values()]
    execute_tool = partial(_execute_tool, turn, tools)
    while (reply := await turn.send_request(request, chat)).tool_calls:
        if not remaining_rounds:
            return replace(reply, finish_reason="length")
        messages = [
            Message(
                "assistant", reply.text, reply.tool_calls, reply.reasoning_details, thinking=reply.thinking
            )
        ]
        for call in reply.tool_calls:
            result = await journal_step(turn, "tool", execute_tool, (call.name, call.arguments))
            messages.append(Message("tool", result, tool_call_id=call.id))
        chat = chat.add_messages(messages, turn.list_quotes())
        remaining_rounds -= 1
        settings = dict(request.settings)
        if not remaining_rounds:
            extra_body = cast(dict[str, object], settings.get("extra_body", model.extra_body))
            settings["extra_body"] = extra_body | {"tool_choice": "none"}
        # The model stays the same: another one could not read this one's signed reasoning.
        request = turn.build_request(request.role, request.model, settings, *turn.allocate_call())
        request.tools = definitions
    return reply


async def _execute_tool(turn: MethodTurn, tools: Mapping[str, Tool], name: str, arguments: str) -> str:
    """Return the text that the model receives for its call of `name`, shortened and without credentials."""
    if name not in tools:
        return f"Error: there is no tool {name[:100]!r}. The tools are: {', '.join(tools)}."
    result = await tools[name].execute(arguments.strip() or "{}")
    result = repair_surrogates(redact_text(result, turn.trajectory.prepared.secrets))
    if (omitted_count := len(result) - MAX_RESULT_CHARACTERS) > 0:
        half = MAX_RESULT_CHARACTERS // 2
        return f"{result[:half]}\n[{omitted_count:,} characters omitted]\n{result[-half:]}"
    return result
