"""Chat messages, and the parts of a model's response: its text, its thinking and its finish reason."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import orjson


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to call the function `name`."""

    id: str
    name: str
    arguments: str  # As the model wrote them. They should be a JSON object, but may be invalid.
    thought_signature: str = ""  # Gemini rejects a later request that does not return it.

    def to_dict(self) -> dict[str, Any]:
        """Return the call in the format of the OpenAI API."""
        function = {"name": self.name, "arguments": self.arguments}
        fields: dict[str, Any] = {"id": self.id, "type": "function", "function": function}
        if self.thought_signature:
            fields["extra_content"] = {"google": {"thought_signature": self.thought_signature}}
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        signature = fields.get("extra_content", {}).get("google", {}).get("thought_signature", "")
        return cls(fields["id"], fields["function"]["name"], fields["function"]["arguments"], signature)


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a chat."""

    role: str  # "system", "user", "assistant" or "tool".
    content: str
    tool_calls: tuple[ToolCall, ...] = ()  # Only for the role "assistant".
    # JSON: opaque reasoning that came with `tool_calls`. The provider needs it back to continue the response.
    reasoning_details: str | None = None
    tool_call_id: str | None = None  # For the role "tool": the call whose result `content` is.
    thinking: str = ""  # The thinking that preceded `tool_calls`.

    def get_tool_fields(self) -> dict[str, Any]:
        """Return the fields other than `role` and `content` that are set, in the format of the OpenAI API."""
        fields: dict[str, Any] = {}
        if self.tool_calls:
            fields["tool_calls"] = [call.to_dict() for call in self.tool_calls]
            if self.thinking:
                fields["reasoning"] = self.thinking
        if self.reasoning_details:
            fields["reasoning_details"] = orjson.loads(self.reasoning_details)
        if self.tool_call_id:
            fields["tool_call_id"] = self.tool_call_id
        return fields

    def to_dict(self) -> dict[str, Any]:
        """Return the message in the format of the OpenAI API."""
        return {"role": self.role, "content": self.content, **self.get_tool_fields()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Return the message whose `to_dict` is `fields`."""
        details = fields.get("reasoning_details")
        return cls(
            fields["role"],
            fields["content"],
            tuple(map(ToolCall.from_dict, fields.get("tool_calls", ()))),
            orjson.dumps(details).decode() if details else None,
            fields.get("tool_call_id"),
            fields.get("reasoning", ""),
        )


class _MarkerPair:
    """The opening and closing markers around one model family's thinking, as regular expressions."""

    def __init__(self, opening: str, closing: str, *, opening_is_optional: bool = True) -> None:
        # The empty group identifies the opening marker. Placed last, it lets the regex engine search for a
        # first character that both markers share, which is ten times faster.
        self._pattern = re.compile(f"{opening}()|{closing}", re.ASCII)
        # Some chat templates put the opening marker in the prompt, so the response has only the closing one.
        self._opening_is_optional = opening_is_optional

    def remove_thinking(self, text: str, thinking_parts: list[str]) -> str:
        """Return `text` without its thinking, which is appended to `thinking_parts`."""
        answer_parts: list[str] = []
        start, in_thinking = 0, False
        for marker in self._pattern.finditer(text):
            is_opening = marker[1] is not None
            if in_thinking and is_opening:
                continue
            (thinking_parts if in_thinking else answer_parts).append(text[start : marker.start()])
            # A closing marker without an opening one: all text before it was thinking.
            if self._opening_is_optional and not (in_thinking or is_opening):
                thinking_parts += answer_parts
                answer_parts.clear()
            start, in_thinking = marker.end(), is_opening
        (thinking_parts if in_thinking else answer_parts).append(text[start:])
        # Without a separator, the end of one part and the start of the next could form a new marker.
        return "\n".join(filter(None, answer_parts))


DEFAULT_THINKING_MARKERS = ("<think>", "</think>")
_THINK_TAG = r"(?i:(?:[a-z]{1,16}[:_])?think(?:ing)?)>"  # The prefix is optional, as in <seed:think>.
_HARMONY_ANALYSIS = r"<\|(?i:channel\|>analysis)(?:<\|message\|>)?"
_HARMONY_FINAL = r"<\|(?i:channel\|>final<\|message\|>)"
_HARMONY_SEPARATOR = r"<\|(?:end|return)\|>|<\|start\|>assistant"
_KNOWN_MARKERS = (
    _MarkerPair(f"<{_THINK_TAG}", f"</{_THINK_TAG}|{_HARMONY_FINAL}"),
    _MarkerPair(_HARMONY_ANALYSIS, _HARMONY_SEPARATOR, opening_is_optional=False),  # Harmony (gpt-oss).
    _MarkerPair("assistantanalysis", "assistantfinal"),  # Harmony without its special tokens.
    _MarkerPair(r"\[THINK\]", r"\[/THINK\]"),  # Mistral.
    _MarkerPair("◁think▷", "◁/think▷"),  # Kimi.
    _MarkerPair(r"<\|channel>thought", r"<channel\|>"),  # Gemma.
    _MarkerPair("<thought>", "</thought>"),  # Gemma on Google's API.
    _MarkerPair(r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere.
    _MarkerPair(r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThoughts and Sky-T1.
    _MarkerPair("<reasoning>", "</reasoning>"),  # Bedrock.
)
# If a server drops special tokens, Harmony's channel name is joined to the first word of the thinking.
_BARE_ANALYSIS = re.compile(r"\s*analysis[A-Z]", re.ASCII)
_HARMONY_FRAMING = re.compile(rf"{_HARMONY_ANALYSIS}|{_HARMONY_SEPARATOR}|^\s*analysis(?=[^a-z ])")
_TAG_START = re.compile(rf"<(?:/?{_THINK_TAG}|\||channel\|>)", re.ASCII)
_MARKER_LITERALS = ("THINK]", "reasoning>", "thought>", "think▷", "assistantanalysis", "assistantfinal")

# Matches every text that `split_thinking` might change. It is valid in both Python and Polars.
THINKING_MARKER_PATTERN = "|".join(
    [_TAG_START.pattern, *map(re.escape, _MARKER_LITERALS), f"^{_BARE_ANALYSIS.pattern}"]
)


def split_thinking(content: str, thinking: str = "", markers: Sequence[str] = ()) -> tuple[str, str]:
    """Return the answer text and the thinking of a response. Splitting the result again changes nothing.

    `thinking` is what the server sent separately from `content`. `markers` is an optional custom pair of
    opening and closing markers.
    """
    # Searching for literals is ten times faster than one search for THINKING_MARKER_PATTERN.
    has_literal = any(map(content.__contains__, _MARKER_LITERALS))
    if not (markers or has_literal or _TAG_START.search(content) or _BARE_ANALYSIS.match(content)):
        return content, thinking
    text, thinking_parts = content, list[str]()
    custom_markers = [_MarkerPair(*map(re.escape, markers))] if markers else []
    for pair in (*custom_markers, *_KNOWN_MARKERS):
        text = pair.remove_thinking(text, thinking_parts)
    if text != content:
        text = text.lstrip()
    if _BARE_ANALYSIS.match(text):
        thinking_parts.append(text)
        text = ""
    cleaned_parts = (_HARMONY_FRAMING.sub("\n", part).strip() for part in thinking_parts)
    inline_thinking = "\n".join(filter(None, cleaned_parts))
    # Some servers send the same thinking both separately and in the content.
    if inline_thinking in ("", thinking.strip()):
        return text, thinking
    return text, f"{thinking}\n{inline_thinking}".lstrip()


_FINISH_REASON_SYNONYMS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length"), "length"),
    "model_context_window_exceeded": "length",
    "repetition": "length",  # vLLM truncates a response that loops.
}
# Stored finish reasons of a truncated response. Older releases stored "repetition" as the server stated it.
TRUNCATED_REASONS = ("length", "repetition")
# Finish reasons of a response that is not an answer, not even a truncated one.
INTERRUPTED_REASON = re.compile(r"error|abort|cancel|insufficient|timeout")
FILTERED_REASON = re.compile(r"filter|safety|recitation|refusal|sensitive|prohibited|blocklist")
TOOL_CALL_REASON = re.compile(r"tool.?(call|use)|function.?call|pause_turn")
NON_ANSWER_REASON = re.compile(
    "|".join(reason.pattern for reason in (INTERRUPTED_REASON, FILTERED_REASON, TOOL_CALL_REASON))
)


def is_non_answer(reason: str | None) -> bool:
    """Return whether the finish `reason` marks an interrupted response, a filtered one or a tool call."""
    return reason != "stop" and bool(NON_ANSWER_REASON.search(reason or ""))


def normalize_finish_reason(raw_reason: str) -> str:
    """Return `raw_reason` in lower case, with each server's synonyms for "stop" and "length" replaced."""
    reason = raw_reason.strip().lower()
    return _FINISH_REASON_SYNONYMS.get(reason, reason)
