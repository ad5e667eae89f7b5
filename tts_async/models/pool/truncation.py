"""Uses token counts to detect that a server truncated an input without returning an error."""

from typing import NamedTuple

from tts_async.models.errors import ErrorCause, ProviderError
from tts_async.models.types import Usage

# Prose has 4 to 5 characters per token, and mathematics has fewer.
_TYPICAL_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS_PER_TOKEN = 4, 7
_SAFE_LENGTH = 1024  # This many characters fit in any practical embedding model.
_SPECIAL_TOKEN_COUNT = 2  # The start and end tokens, which a server's count may omit.
_COMMON_TOKEN_LIMITS = (128, 256, 384, 512, 1024, 2048, 4096, 8192, 16384, 32768)


def check_chat_truncation(usage: Usage, prompt_length: int, context_length: int | None) -> None:
    """Raise ProviderError if `usage` shows that the server dropped part of the prompt.

    That happens if the prompt is too long, or if the response fills the context. `prompt_length` is in
    characters, and `context_length` is in tokens.
    """
    if not (tokens := usage.input_tokens):
        return
    if _is_prompt_truncated(tokens, prompt_length, context_length):
        message = (
            f"The prompt is too long. The server counted {tokens:,} tokens for {prompt_length:,} characters, "
            "so it truncated the prompt."
        )
        raise ProviderError(ErrorCause.CONTEXT_OVERFLOW, message, maybe_billed=True, usage=usage)
    if context_length and tokens + (usage.output_tokens or 0) > context_length + 1:
        message = (
            f"The response exceeded the context of {context_length:,} tokens, "
            "so the server dropped the start of the prompt."
        )
        raise ProviderError(ErrorCause.CONTEXT_OVERFLOW, message, maybe_billed=True, usage=usage)


def _is_prompt_truncated(tokens: int, prompt_length: int, context_length: int | None) -> bool:
    """Return whether the server's count of `tokens` is too low for `prompt_length`, or is at a cut-off."""
    if not context_length:
        return prompt_length > 2 * _MAX_CHARACTERS_PER_TOKEN * tokens + _SAFE_LENGTH
    fills_context = tokens >= context_length - 1
    has_too_few_tokens = prompt_length > max(_MAX_CHARACTERS_PER_TOKEN * tokens, 2 * context_length)
    # Ollama truncates to half of the context plus a few tokens.
    is_at_half = -1 <= tokens - context_length // 2 <= 4
    is_halved = is_at_half and prompt_length > _TYPICAL_CHARACTERS_PER_TOKEN * tokens
    return fills_context or has_too_few_tokens or is_halved


class _TextSize(NamedTuple):
    characters: int
    tokens: int


class EmbeddingLimit:
    """The observed input limits of an embedding model.

    A batch's token total cannot show which input was truncated, so a text that may be too long is sent
    separately. In each method, `context_length` is the configured or listed token limit, if there is one.
    """

    def __init__(self) -> None:
        self.merges_batches = False  # The server returns one vector for a list of texts.
        self._observed_token_limit: int | None = None
        self._longest_intact = _TextSize(_SAFE_LENGTH, tokens=0)  # The longest text that was not truncated.

    def is_known(self, context_length: int | None) -> bool:
        return bool(context_length or self._observed_token_limit)

    def may_truncate(self, text_length: int, context_length: int | None) -> bool:
        """Return whether a text of `text_length` characters may be too long, at one token per character."""
        return text_length > (context_length or self._observed_token_limit or self._longest_intact.characters)

    def check_truncation(self, usage: Usage, text_length: int, context_length: int | None) -> None:
        """Learn from the `usage` of a single text, and raise ProviderError if that text was truncated."""
        if not (tokens := usage.input_tokens) or not self.may_truncate(text_length, context_length):
            return
        if self._observed_token_limit and tokens > self._observed_token_limit + _SPECIAL_TOKEN_COUNT:
            self._observed_token_limit = None  # The earlier observation was a coincidence.
        if limit := context_length or self._observed_token_limit:
            is_truncated = tokens >= limit - _SPECIAL_TOKEN_COUNT
        else:
            intact = self._longest_intact
            is_at_common_limit = any(
                0 <= common - tokens <= _SPECIAL_TOKEN_COUNT for common in _COMMON_TOKEN_LIMITS
            )
            has_too_few_tokens = text_length > _MAX_CHARACTERS_PER_TOKEN * tokens
            matches_shorter_text = tokens == intact.tokens and text_length > 1.05 * intact.characters
            is_truncated = is_at_common_limit or has_too_few_tokens or matches_shorter_text
        if is_truncated:
            self._observed_token_limit = self._observed_token_limit or tokens
            message = f"The embedding model read only the first {tokens:,} tokens of a text."
            raise ProviderError(ErrorCause.CONTEXT_OVERFLOW, message, maybe_billed=True, usage=usage)
        self._longest_intact = max(self._longest_intact, _TextSize(text_length, tokens))
