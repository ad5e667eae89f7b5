"""The object that a method receives to generate one answer. It implements both `Turn` and `State`."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tts_async.datasets.exposed_columns import ExposedColumns
from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.methods.method import Reply
from tts_async.methods.mixing import Ancestor
from tts_async.models.client.call import Request
from tts_async.models.types import CallFailed, RequestAborted
from tts_async.pipeline.generation import feedback
from tts_async.pipeline.generation.branches import ROOT_ID, Branch, current_branch
from tts_async.pipeline.generation.call_options import CallOptions
from tts_async.pipeline.generation.chat import Chat
from tts_async.pipeline.generation.experiment import OVERRIDABLE_SETTINGS
from tts_async.pipeline.generation.prefill import send_prefilled
from tts_async.pipeline.generation.rewards import score_reply
from tts_async.pipeline.generation.steps import journal_step
from tts_async.pipeline.generation.tool_loop import run_tool_loop
from tts_async.pipeline.generation.tools import build_tools
from tts_async.sandbox.execution import Execution
from tts_async.score import Score
from tts_async.store.message_packing import Quote
from tts_async.utils.compact_text import CompactText, compact_text, get_raw_field
from tts_async.utils.hashing import (
    compute_answer_key,
    compute_call_key,
    derive_key,
    is_derived_key,
    stable_hash,
)

if TYPE_CHECKING:
    from tts_async.pipeline.generation.trajectory import Trajectory

_END_REPLY = Reply("")


class Slot:
    """The container for one answer of a state. If `done` is set and `reply` is None, there is no answer."""

    __slots__ = ("ancestor", "chat", "done", "key", "reply")

    def __init__(self) -> None:
        self.done = asyncio.Event()
        self.key = 0
        self.reply: Reply | None = None
        self.ancestor: Ancestor | None = None  # Set only if the mix has a policy.
        self.chat: Chat | None = None  # Set only if the method continues chats.


class MethodTurn:
    """The implementation of the `Turn` and `State` protocols, which document the public methods.

    Calls, samples and steps (`turn.once`) are counted per branch, so their keys do not depend on arrival
    order. A call of the root branch is keyed by the number of calls that causally precede it, and any other
    call by its branch's id and its index within that branch.

    Older releases keyed the calls of branches by content, and counted samples per turn. A turn that has a
    stored call with such a key keeps that count, so that it sends the same prompts.
    """

    def __init__(self, trajectory: Trajectory, step: int, slot: int, previous: Sequence[Slot]) -> None:
        self.trajectory, self.step, self.slot = trajectory, step, slot
        self.position = {**trajectory.position, "step": step, "slot": slot}
        self.parents: list[int] = []
        self.dependency_failed = False  # True if a call or a parent that the method awaited has failed.
        self.ends_trajectory = False
        self.chats: dict[int | None, Chat] = {}  # By call key.
        self._previous = previous
        self.root_branch = Branch()
        self.recorded = trajectory.recorded.turns.pop((step, slot), None)
        self._has_content_keys = self._detect_content_keys()
        self._quotes = {("question", 0): Quote("question", None, trajectory.problem.question)}
        self._request_counts: defaultdict[object, int] = defaultdict(int)  # Only for content keys.

    @property
    def question(self) -> str:
        return self.trajectory.problem.question

    @property
    def columns(self) -> Mapping[str, Any]:
        return ExposedColumns(self.trajectory.problem)

    def final(self, reply: Reply) -> str | None:
        self.trajectory.prepared.record_final_use()
        return self.trajectory.final_answers.get_final(reply, strict=True)

    def ask(self, prompt: str, /, **values: object) -> Awaitable[Reply]:
        return self.create_call(None, prompt, values)

    def using(self, **overrides: Any) -> CallOptions:
        return CallOptions(self).using(**overrides)

    def after(self, reply: Reply) -> CallOptions:
        return CallOptions(self).after(reply)

    def continue_reply(
        self, reply: Reply, text: str = "", *, thinking: bool | None = None
    ) -> Awaitable[Reply]:
        return CallOptions(self).continue_reply(reply, text, thinking=thinking)

    def score_reply(self, reply: Reply, *, model: str) -> Awaitable[float]:
        return score_reply(self, reply, model, *self.allocate_call())

    def evaluate_answer(self, reply: Reply) -> Awaitable[Score]:
        return feedback.evaluate_answer(self, reply)

    def run_code(self, source: str, stdin: str = "") -> Awaitable[Execution]:
        return feedback.run_code(self, source, stdin)

    def sample(self, population: int, count: int) -> list[int]:
        # The class docstring explains why a turn with content keys counts in the root branch.
        branch = self.root_branch if self._has_content_keys else self.get_branch()
        event = (self.trajectory.key, self.step, self.slot, "sample", branch.count_event("sample"))
        seed = stable_hash(*event) if branch.id == ROOT_ID else stable_hash(*event, branch.id)
        remaining = list(range(population))
        return [remaining.pop(stable_hash(seed, draw) % len(remaining)) for draw in range(count)]

    def once[T](self, function: Callable[..., T | Awaitable[T]], /, *arguments: object) -> Awaitable[T]:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return journal_step(self, name, function, arguments)

    def end(self) -> Reply:
        if self.step == 1:
            raise TypeError("turn.end() cannot be used in the first state. Return it from advance")
        self.ends_trajectory = True
        return _END_REPLY

    def __len__(self) -> int:
        return len(self._previous)

    def __getitem__(self, slot: int) -> Awaitable[Reply]:
        return self._wait_for_parent(range(len(self))[slot])

    async def peek(self) -> list[Reply]:
        return [await self._wait_for_answer(slot) for slot in range(len(self))]

    def create_call(
        self, options: CallOptions | None, role: str, values: Mapping[str, object]
    ) -> Awaitable[Reply]:
        """Return an awaitable that sends the prompt `role`, filled with `values`.

        The call gets its key here and not when it is awaited, so that gathered calls keep their order.
        """
        if setting_names := values.keys() & OVERRIDABLE_SETTINGS:
            self._reject_settings(role, setting_names)
        call_index, key = self.allocate_call()
        content_key = self._compute_content_key(options, role, values) if self._has_content_keys else 0
        # A call can wait long for a connection, so it holds its values in their compact form.
        quoted_texts = [quote.text for quote in self._quotes.values()]
        compact_values = {
            name: get_raw_field(value, "text")
            if type(value) is Reply
            else compact_text(str(value), quoted_texts)
            for name, value in values.items()
        }
        parents = sorted(self.get_branch().parents)
        return self._send_call(options, role, compact_values, call_index, key, content_key, parents)

    def _reject_settings(self, role: str, setting_names: set[str]) -> None:
        """Raise InputError if a setting, such as temperature, was passed to `ask` instead of `using`."""
        if misplaced := setting_names.difference(self.trajectory.prepared.prompts.get_placeholders(role)):
            name = min(misplaced)
            raise InputError(
                f"turn.ask({role!r}) received {name}, which is not a placeholder in {role}.txt. To override "
                f"a model setting, write turn.using({name}=...).ask({role!r}, ...)."
            )

    def allocate_call(self) -> tuple[int, int]:
        """Count a call of the current branch, and return its index and key."""
        branch = self.get_branch()
        call_index = branch.count_call()
        if branch.id == ROOT_ID:
            return call_index, compute_call_key(self.trajectory.key, self.step, self.slot, call_index)
        return call_index, derive_key(self._compute_answer_key(), branch.id, branch.call_counts[branch.id])

    def list_quotes(self) -> list[Quote]:
        return list(self._quotes.values())

    def get_branch(self) -> Branch:
        return current_branch.get() or self.root_branch

    def _compute_answer_key(self) -> int:
        return compute_answer_key(self.trajectory.key, self.step, self.slot)

    def _detect_content_keys(self) -> bool:
        """Return whether an older release keyed any of this turn's stored calls by its content."""
        return self.recorded is not None and any(
            key != compute_call_key(self.trajectory.key, self.step, self.slot, call.call_index)
            and not is_derived_key(key, self._compute_answer_key())
            for key, call in self.recorded.calls.items()
        )

    def _compute_content_key(
        self, options: CallOptions | None, role: str, values: Mapping[str, object]
    ) -> int:
        """Return the key that older releases gave to a call in a branch, or to one whose key was taken."""
        texts = {name: str(value) for name, value in values.items()}
        prompt_hash = hash((role, *texts.values()))
        self._request_counts[prompt_hash] += 1
        overrides: list[object] = []
        if options:
            continued_key = options.continued_reply and options.continued_reply.call_key
            overrides = [options.model, options.settings, continued_key]
        content = stable_hash(self.trajectory.key, self.step, self.slot, role, texts, *overrides)
        return stable_hash(content, self._request_counts[prompt_hash])

    async def _send_call(
        self,
        options: CallOptions | None,
        role: str,
        values: dict[str, str | CompactText],
        call_index: int,
        key: int,
        content_key: int,
        parents: list[int],
    ) -> Reply:
        """Draw a model, and return its reply to the prompt `role`.

        `key` identifies the call, and `content_key` is its key in older releases, or 0. `parents` are the
        slots of the previous state that the calling branch has read, which a mixing policy receives.
        """
        prepared = self.trajectory.prepared
        prefix = None
        if options and (earlier := options.continued_reply):
            prefix = (await self.load_chat(earlier)).add_messages([Message("assistant", earlier.text)])
        chat = self._build_chat(role, values, prefix)
        ancestors = [ancestor for slot in parents if (ancestor := self._previous[slot].ancestor)]
        explicit_model = options.model if options else None
        model = explicit_model or prepared.mixer.draw_model(key, self.step, self.slot, role, ancestors)
        settings = options.settings if options else {}
        request = self.build_request(
            role, model, settings, call_index, key, is_model_explicit=bool(explicit_model)
        )
        if options and options.prefill:
            return await send_prefilled(options, request, chat, options.prefill)
        tools = options.tools if options else None
        if tools is None and model in prepared.tool_models:
            tools = build_tools(prepared.models[model].tools, prepared.benchmark.limits)
        if tools:
            return await run_tool_loop(self, request, chat, tools)
        return await self.send_request(request, chat, content_key)

    def build_request(
        self,
        role: str,
        model: str,
        settings: Mapping[str, object],
        call_index: int,
        key: int,
        *,
        is_model_explicit: bool = True,
    ) -> Request:
        """Return a request at this turn's position. `send_request` adds its messages."""
        return Request(
            key=key,
            stage="generate",
            role=role,
            model=model,
            messages=list,
            settings=settings,
            is_model_explicit=is_model_explicit,
            position={**self.position, "call": call_index},
            priority=self.trajectory.compute_priority(self.step, call_index, model),
            affinity=self.trajectory.key,
        )

    async def send_request(self, request: Request, chat: Chat, content_key: int = 0) -> Reply:
        """Return the stored reply to `request` with the messages of `chat`, or else send it."""
        trajectory, recorded = self.trajectory, self.recorded
        request.messages = lambda: [*trajectory.system_messages, *chat.render_messages()]
        request.quotes = chat.quotes
        try:
            with current_branch.set(None):  # The client's tasks must not become branches.
                reply = None
                if recorded:
                    reply = await trajectory.claim_recorded_reply(recorded, request, content_key)
                    while request.key in recorded.calls:  # A new reply needs an unused key.
                        request.key = derive_key(self._compute_answer_key(), request.key)
                reply = reply or await trajectory.backend.send_request(request)
                if trajectory.prepared.uses_final:
                    await trajectory.final_answers.prefetch([reply])
        except CallFailed, RequestAborted:
            self.dependency_failed = True
            raise
        self.chats[reply.call_key] = chat
        self._add_quotes("text", reply.call_key, reply)
        return reply

    def _build_chat(self, role: str, values: dict[str, str | CompactText], prefix: Chat | None) -> Chat:
        """Return the chat that appends the prompt `role` to `prefix`, or else to the problem's history."""
        # The closure must not refer to the turn: a chat may outlive it, and would keep all ancestors alive.
        prompts = self.trajectory.prepared.prompts
        common_values = self.trajectory.prompt_values
        history = self.trajectory.history

        def render_messages() -> list[Message]:
            earlier_messages = prefix.render_messages() if prefix else history
            return [*earlier_messages, *prompts.render_messages(role, common_values | values)]

        quotes = self._quotes.values()
        return Chat(render_messages, list(dict.fromkeys([*prefix.quotes, *quotes]) if prefix else quotes))

    async def load_chat(self, reply: Reply) -> Chat:
        """Return the chat that produced `reply`, without `reply`."""
        self.trajectory.prepared.record_chat_continuation()
        assert reply.call_key is not None
        with current_branch.set(None):
            chat = self.chats.get(reply.call_key) or await self.trajectory.backend.load_chat(reply.call_key)
        if chat is None:
            raise InputError("Continuing a chat requires the messages of its call, but they are not stored.")
        messages = chat.render_messages()  # Rendering them later would recurse once per earlier call.
        return Chat(lambda: messages, chat.quotes)

    async def _wait_for_parent(self, slot: int) -> Reply:
        """Return the answer in `slot` of the previous state, and record it as a parent."""
        reply = await self._wait_for_answer(slot)
        self.get_branch().parents.add(slot)
        if slot not in self.parents:
            self.parents.append(slot)
        return reply

    async def _wait_for_answer(self, index: int) -> Reply:
        """Return the answer in slot `index` of the previous state. Raise RequestAborted if it failed."""
        slot = self._previous[index]
        await slot.done.wait()
        if slot.reply is None:
            self.dependency_failed = True
            raise RequestAborted
        if slot.chat:
            self.chats[slot.reply.call_key] = slot.chat
        self._add_quotes("answer", slot.key, slot.reply)
        return slot.reply

    def _add_quotes(self, source: Literal["answer", "text"], key: int | None, reply: Reply) -> None:
        """Let the stored prompts of later calls refer to the text and thinking of `reply` by key."""
        self._quotes[source, key or 0] = Quote(source, key, get_raw_field(reply, "text"))
        if reply.call_key and (thinking := get_raw_field(reply, "thinking")):
            self._quotes["thinking", reply.call_key] = Quote("thinking", reply.call_key, thinking)
