"""Continuing an assistant's message.

Chat templates rewrite a final assistant message: Qwen3's closes the thinking before it, for example. So the
server renders only the earlier messages, and the prefill is appended to that prompt as plain text.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tts_async.config.endpoint import Model
from tts_async.errors import InputError
from tts_async.messages import DEFAULT_THINKING_MARKERS, split_thinking
from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.pool.replica import Replica
from tts_async.models.responses import (
    RawResponse,
    as_dict,
    as_list,
    as_text,
    get_first_dict,
    repair_surrogates,
)
from tts_async.models.types import Completion

_CHAT_ONLY_FIELDS = {"stream", "stream_options", "chat_template_kwargs", "reasoning_effort", "top_logprobs"}
# The thinking markers of the model families that have a token for their closing marker.
_TOKEN_MARKERS = (
    DEFAULT_THINKING_MARKERS,
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)


def require_prefill_support(replica: Replica, model: Model) -> None:
    """Raise InputError unless `replica` can continue a message of `model`."""
    info = replica.listing.get(model.name)
    if not replica.dialect.supports_prefill:
        cause = f"{replica.url} cannot continue a message. Serve it with vLLM or llama.cpp."
    elif "gpt-oss" in f"{model.name} {info.root if info else ''}".lower():
        cause = "the channels of gpt-oss cannot be continued as text. Use another model."
    else:
        return
    raise InputError(f"The method uses a prefill or continue_reply with {model.name}, but {cause}")


async def check_prefill_support(replicas: Sequence[Replica], model: Model) -> None:
    """Raise InputError if one of `replicas` is up and cannot continue a message of `model`. This is free."""
    for replica in replicas:
        if replica.is_identified:
            try:
                await render_prompt(replica, model, [{"role": "user", "content": "Hello"}])
                await _check_thinking_markers(replica, model)
            except ProviderError as error:
                if replica.listing:  # Without a model list, the server is probably down.
                    raise InputError(
                        f"A prefill needs {replica.url} to render the chat template of {model.name}, which "
                        f"failed: {error.message}\nUse the server's own URL instead of a gateway."
                    ) from None


async def _check_thinking_markers(replica: Replica, model: Model) -> None:
    """Raise InputError if the tokenizer of `model` has a token for other thinking markers than its own."""
    configured = model.thinking_markers or DEFAULT_THINKING_MARKERS
    for markers in dict.fromkeys([configured, *_TOKEN_MARKERS]):
        _, closing_marker = markers
        response = await replica.dialect.tokenize_text(replica, model, closing_marker)
        if len(as_list(as_dict(response).get("tokens"))) != 1:
            continue
        if markers == configured:
            return
        raise InputError(
            f"A prefill for {model.name} would close its thinking with {configured[1]}, but its "
            f"tokenizer uses {closing_marker}. Set thinking_markers = {json.dumps(markers)} for this model."
        )


async def render_prompt(replica: Replica, model: Model, messages: Sequence[Mapping[str, Any]]) -> str:
    """Return the prompt that the chat template of `model` gives for `messages`. Raises ProviderError."""
    require_prefill_support(replica, model)
    variables = {"reasoning_effort": model.reasoning_effort} if model.reasoning_effort else {}
    variables |= as_dict(model.extra_body.get("chat_template_kwargs"))
    body = {"model": model.name, "messages": messages, "chat_template_kwargs": variables}
    if not (prompt := as_text(as_dict(await replica.dialect.render_chat(replica, body)).get("prompt"))):
        raise ProviderError(ErrorCause.BAD_REPLY, "The server did not render the chat template.")
    return prompt


def _move_opening_marker(prompt: str, prefill: str, marker: str) -> tuple[str, str]:
    """Return `prompt` and `prefill`, with a `marker` that ends the prompt moved to the start of the prefill.

    Some chat templates open the thinking themselves, and the prefill must not open it a second time.
    """
    before, found_marker, after = prompt.rpartition(marker)
    if not found_marker or after.strip():
        return prompt, prefill
    return before, prefill if prefill.startswith(marker) else marker + after + prefill


async def fetch_continuation(
    replica: Replica, model: Model, fields: Mapping[str, Any], messages: Sequence[Mapping[str, Any]]
) -> Completion:
    """Return the last of `messages` together with its continuation. `fields` are those of a chat request."""
    markers = model.thinking_markers or DEFAULT_THINKING_MARKERS
    prompt = await render_prompt(replica, model, messages[:-1])
    prompt, prefill = _move_opening_marker(prompt, messages[-1]["content"], marker=markers[0])
    body = {name: value for name, value in fields.items() if name not in _CHAT_ONLY_FIELDS}
    body |= replica.dialect.build_completion_fields(markers) | {"prompt": prompt + prefill}
    if model.logprobs:
        body["logprobs"] = 1
    response = as_dict(await replica.post_page("/completions", body))
    choice = get_first_dict(response.get("choices"))
    text = repair_surrogates(as_text(choice.get("text")))
    # The dialect parses only chat responses, so the text is put into that form.
    chat_response = response | {"choices": [choice | {"message": {"content": text}}]}
    result = replica.dialect.parse_completion(RawResponse.from_body(chat_response), model)
    result.text, result.thinking = split_thinking(prefill + text, "", model.thinking_markers)
    return result
