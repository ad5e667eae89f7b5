"""Prefill: requests whose last message is the start of the assistant's reply."""

from typing import TYPE_CHECKING

from tts_async.errors import InputError
from tts_async.messages import DEFAULT_THINKING_MARKERS, Message
from tts_async.methods.method import Reply
from tts_async.models.client.call import Request
from tts_async.pipeline.generation.chat import Chat

if TYPE_CHECKING:
    from tts_async.pipeline.generation.call_options import CallOptions


async def send_prefilled(options: CallOptions, request: Request, chat: Chat, prefill: str) -> Reply:
    """Send `chat` with a reply that starts with `prefill`, and return the whole reply."""
    turn = options.turn
    prepared = turn.trajectory.prepared
    tools = prepared.models[request.model].tools if options.tools is None else options.tools
    if tools:
        raise InputError(
            f"A call to {request.model} has both tools and a prefill, which no server supports together. "
            "Add turn.using(tools=[]) to that call."
        )
    prepared.record_prefill(request.model, is_named=bool(options.model))
    prefilled_chat = chat.add_messages([Message("assistant", prefill)], turn.list_quotes())
    reply = await turn.send_request(request, prefilled_chat)
    turn.chats[reply.call_key] = chat  # `reply` includes `prefill`.
    return reply


async def continue_reply(
    options: CallOptions, reply: Reply, text: str, thinking: bool | None, call_index: int, key: int
) -> Reply:
    """Return `reply` with `text` and the model's continuation appended. See `Asker.continue_reply`."""
    turn = options.turn
    model = options.model or reply.drawn or ""
    markers = turn.trajectory.prepared.models[model].thinking_markers or DEFAULT_THINKING_MARKERS
    continues_thinking = bool(reply.thinking) if thinking is None else thinking
    prefill = _build_prefill(reply, text, *markers, continues_thinking=continues_thinking)
    request = turn.build_request("continue", model, options.settings, call_index, key)
    return await send_prefilled(options, request, await turn.load_chat(reply), prefill)


def _build_prefill(reply: Reply, text: str, opening: str, closing: str, *, continues_thinking: bool) -> str:
    """Return `reply` as raw model output, with `text` appended to its thinking or to its text.

    `opening` and `closing` are the markers that enclose the thinking.
    """
    is_complete = reply.finish_reason != "length"
    if continues_thinking:
        return f"{opening}\n{_join_texts(reply.thinking.lstrip(), text, is_complete or bool(reply.text))}"
    thinking = f"{opening}\n{reply.thinking.strip()}\n{closing}\n\n" if reply.thinking else ""
    return thinking + _join_texts(reply.text, text, is_complete)


def _join_texts(start: str, addition: str, is_finished: bool) -> str:
    """Return `start` followed by `addition`, which begins a new line if `start` is a finished text."""
    would_touch = start[-1:].strip() and addition[:1].strip()  # No whitespace separates them.
    return f"{start}\n{addition}" if is_finished and would_touch else start + addition
