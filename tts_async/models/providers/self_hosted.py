"""Servers that users run themselves. Each is detected from the `owned_by` field of its model list."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tts_async.config.endpoint import Model
from tts_async.models.providers.base import Adaptations, Dialect, Server
from tts_async.models.responses import as_count, as_dict, as_list

_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


class VLLM(Dialect):
    name = model_owner = "vllm"
    # Without these, the values in the model's generation_config.json apply.
    neutral_settings: ClassVar[Mapping[str, float]] = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
    lists_every_model = True
    truncates_embedding_inputs = False
    supports_prefill = True
    reasoning_field = "reasoning"

    async def render_chat(self, server: Server, body: dict[str, Any]) -> Any:
        tokens = as_dict(await server.post_page("/tokenize", body, from_root=True)).get("tokens")
        return await server.post_page(
            "/detokenize", {"model": body["model"], "tokens": tokens}, from_root=True
        )

    async def tokenize_text(self, server: Server, model: Model, text: str) -> Any:
        body = {"model": model.name, "prompt": text, "add_special_tokens": False}
        return await server.post_page("/tokenize", body, from_root=True)

    def build_completion_fields(self, markers: Sequence[str]) -> dict[str, Any]:
        # The rendered prompt already has its special tokens.
        return {"add_special_tokens": False, "skip_special_tokens": False}

    async def check_health(self, server: Server) -> None:
        await server.fetch_page("/health", from_root=True)  # /models succeeds even if the engine has crashed.


class SGLang(Dialect):
    name = model_owner = "sglang"
    neutral_settings = VLLM.neutral_settings
    reasoning_field = "reasoning_content"
    truncates_embedding_inputs = False


class LlamaCpp(Dialect):
    name, model_owner = "llama.cpp", "llamacpp"
    neutral_settings: ClassVar[Mapping[str, float]] = {
        "top_k": 0,
        "min_p": 0.0,
        "repeat_penalty": 1.0,
        **_NO_PENALTIES,
    }
    truncates_embedding_inputs = False
    supports_prefill = True
    reasoning_field = "reasoning_content"

    async def render_chat(self, server: Server, body: dict[str, Any]) -> Any:
        return await server.post_page("/apply-template", body, from_root=True)

    async def tokenize_text(self, server: Server, model: Model, text: str) -> Any:
        return await server.post_page("/tokenize", {"model": model.name, "content": text}, from_root=True)

    def build_completion_fields(self, markers: Sequence[str]) -> dict[str, Any]:
        return {"preserved_tokens": markers}

    def build_chat_body(
        self, model: Model, seed: int, adaptations: Adaptations, stream: bool
    ) -> dict[str, Any]:
        # The default returns 20 alternatives for each sampled token, and 0 returns no logprobs at all.
        top_logprobs = {"top_logprobs": 1} if model.logprobs else {}
        return top_logprobs | super().build_chat_body(model, seed, adaptations, stream)


class Ollama(Dialect):
    name, model_owner = "ollama", "library"
    neutral_settings: ClassVar[Mapping[str, float]] = _NO_PENALTIES
    truncates_prompts = True
    reasoning_field = "reasoning"

    def list_unset_settings(self, body: Mapping[str, Any]) -> tuple[str, ...]:
        # Only a Modelfile can set the first three, so they are unset even if `body` has them.
        return "top_k", "min_p", "repeat_penalty", *super().list_unset_settings(body)

    async def fetch_context_length(self, server: Server, name: str) -> int | None:
        loaded_models = as_dict(await server.fetch_page("/api/ps", from_root=True)).get("models")
        for row in map(as_dict, as_list(loaded_models)):
            if row.get("name") in self._list_name_variants(name):
                return as_count(row.get("context_length")) or None
        return None
