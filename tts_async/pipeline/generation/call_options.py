"""The overrides that `turn.using` and `turn.after` apply to a turn's next call."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tts_async.methods.method import Reply, ToolLike
from tts_async.pipeline.generation.prefill import continue_reply
from tts_async.pipeline.generation.tools import Tool, build_tools

if TYPE_CHECKING:
    from tts_async.pipeline.generation.turn import MethodTurn


@dataclass(frozen=True, slots=True)
class CallOptions:
    """The implementation of `Asker`, which documents the methods."""

    turn: MethodTurn
    model: str | None = None
    settings: Mapping[str, object] = field(default_factory=dict)
    continued_reply: Reply | None = None
    tools: Mapping[str, Tool] | None = None  # By name. None selects the model's tools.
    prefill: str = ""

    def ask(self, prompt: str, /, **values: object) -> Awaitable[Reply]:
        return self.turn.create_call(self, prompt, values)

    def using(
        self,
        *,
        model: str | None = None,
        tools: Sequence[ToolLike] | None = None,
        prefill: str | None = None,
        **settings: object,
    ) -> CallOptions:
        prepared = self.turn.trajectory.prepared
        settings = prepared.validate_overrides(model, settings)
        if not isinstance(prefill, str | None):
            raise TypeError(f"turn.using: prefill must be a str, not {type(prefill).__name__}")
        return replace(
            self,
            model=model or self.model,
            settings={**self.settings, **settings},
            tools=self.tools if tools is None else build_tools(tools, prepared.benchmark.limits),
            prefill=self.prefill if prefill is None else prefill,
        )

    def after(self, reply: Reply) -> CallOptions:
        if reply.call_key is None:
            raise TypeError("turn.after requires a Reply that a model generated")
        return replace(self, continued_reply=reply)

    def continue_reply(
        self, reply: Reply, text: str = "", *, thinking: bool | None = None
    ) -> Awaitable[Reply]:
        if reply.call_key is None:
            raise TypeError("turn.continue_reply requires a Reply that a model generated")
        return continue_reply(self, reply, text, thinking, *self.turn.allocate_call())
