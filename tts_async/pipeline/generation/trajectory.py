"""The execution of one trajectory. Each answer is a task that waits only for the parents it awaits."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol
from zlib import crc32

import orjson
from anyio.abc import TaskGroup

from tts_async import plugins
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError, TtsError
from tts_async.methods.method import Reply
from tts_async.methods.mixing import Ancestor
from tts_async.models.client.call import Request, apply_model_prompts
from tts_async.models.types import CallFailed, RequestAborted
from tts_async.pipeline.generation.branches import current_branch, install_task_factory
from tts_async.pipeline.generation.chat import Chat
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.generation.feedback import attach_score, get_attached_score
from tts_async.pipeline.generation.final_answer_cache import FinalAnswerCache
from tts_async.pipeline.generation.recorded_turn import RecordedTurn
from tts_async.pipeline.generation.turn import MethodTurn, Slot
from tts_async.pipeline.grading.final_answer_extractor import FinalAnswerExtractor
from tts_async.store import message_packing
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.utils.hashing import compute_answer_key, compute_trajectory_key
from tts_async.utils.redaction import redact_settings
from tts_async.utils.tasks import get_first_exception

# Exceeds any result of `estimate_remaining_time`, so that a problem's rank takes precedence in a priority.
_RANK_WEIGHT = 1 << 36


class TrajectoryBackend(Protocol):
    """The I/O of a trajectory. A run, a served request, a dry run and a replay each implement it."""

    def send_request(self, request: Request) -> Awaitable[Reply]: ...
    def store_row(self, table: str, row: Mapping[str, object]) -> None: ...
    def record_failure(self, columns: Mapping[str, object], cause: str, message: str) -> None: ...
    def stop_run(self, error: TtsError, /) -> None: ...

    async def load_chat(self, call_key: int, /) -> Chat | None:
        """Return the stored messages of the call with `call_key`, or None if they are not available."""

    async def run_step(
        self, function: Callable[..., Any], arguments: Sequence[object]
    ) -> tuple[Any, float | None]:
        """Return the result of a `turn.once` step and its duration in seconds, or a placeholder and None."""


class NullBackend:
    """A base for backends that have no side effects: it stores nothing, and aborts all requests and steps."""

    async def send_request(self, request: Request) -> Reply:
        raise RequestAborted

    async def run_step(self, function: Callable[..., Any], arguments: Sequence[object]) -> tuple[Any, None]:
        raise RequestAborted

    async def load_chat(self, call_key: int) -> Chat | None:
        return None

    def store_row(self, table: str, row: Mapping[str, object]) -> None: ...
    def record_failure(self, columns: Mapping[str, object], cause: str, message: str) -> None: ...
    def stop_run(self, error: TtsError) -> None: ...


class RecordedAnswer(NamedTuple):
    key: int
    reply: Reply
    parents: list[int]
    chat: Chat | None


@dataclass
class RecordedTrajectory:
    """The stored rows that a trajectory resumes from, starting one state before `first_incomplete_step`."""

    first_incomplete_step: int = 1
    answers: dict[tuple[int, int], RecordedAnswer] = field(default_factory=dict)  # By step and slot.
    turns: dict[tuple[int, int], RecordedTurn] = field(default_factory=dict)  # Only unfinished answers.

    def iter_replies(self) -> Iterator[Reply]:
        yield from (answer.reply for answer in self.answers.values())
        yield from (call.reply for turn in self.turns.values() for call in turn.calls.values())


class Trajectory:
    """One method on one problem with one seed: its states, and the tasks that generate their answers."""

    def __init__(
        self,
        prepared: PreparedExperiment,
        problem: Problem,
        seed: int,
        backend: TrajectoryBackend,
        extractor: FinalAnswerExtractor,
        *,
        states: int,
        rank: int = 0,
        recorded: RecordedTrajectory | None = None,
    ) -> None:
        self.prepared, self.problem, self.backend = prepared, problem, backend
        self.extractor = extractor
        self.final_answers = FinalAnswerCache(extractor, prepared.grader_name, problem)
        self.recorded = recorded or RecordedTrajectory()
        position = (*prepared.label, problem.id, seed)
        self.key = compute_trajectory_key(*position)
        self.position = dict(zip(TRAJECTORY_COLUMNS, position, strict=True))
        answer_format = prepared.prompts.render("format_own" if problem.own_format else "format_boxed")
        self.prompt_values = {"question": problem.question, "answer_format": answer_format}
        self.system_messages = [message for message in problem.history if message.role == "system"]
        self.history = [message for message in problem.history if message.role != "system"]
        self.state_count = states  # Reduced if the trajectory ends early.
        self.ended_early = False
        self.generated_count = 0
        self.on_answer: Callable[[int], None] = lambda _: None  # Receives the step of each new answer.
        self._rank = rank
        self._last_started_step = self._pending_task_count = 0
        install_task_factory()

    def start(self, tasks: TaskGroup, on_finish: Callable[[Trajectory], None] = lambda _: None) -> None:
        """Start generating answers in `tasks`.

        `on_finish` is called once every answer is generated, has failed, or depends on one that failed.
        """
        self._tasks, self._on_finish = tasks, on_finish
        self._pending_task_count = 1
        if self._needs_final_answers():
            tasks.start_soon(self._prefetch_and_start, name="prefetch")
        else:
            self._start_generation()
            self._finish_task()

    def compute_priority(self, step: int, call_index: int, model: str) -> int:
        """Return a call's priority. Lower goes first: by problem rank, then by longest remaining chain."""
        return self._rank * _RANK_WEIGHT - self.prepared.estimate_remaining_time(step, call_index, model)

    async def claim_recorded_reply(
        self, recorded: RecordedTurn, request: Request, content_key: int
    ) -> Reply | None:
        """Claim and return a stored reply to `request`, or return None if there is none.

        The lookup order is the request's key, the legacy `content_key`, then any unclaimed matching call.
        """
        calls, messages = recorded.calls, request.messages()
        settings = orjson.loads(orjson.dumps(redact_settings(request.settings)))

        @cache
        def compute_checksum(model_name: str) -> int:
            model = self.prepared.models[model_name].model_copy(update=request.settings)
            return message_packing.compute_checksum(apply_model_prompts(model, messages))

        def is_match(key: int) -> bool:
            """Return whether call `key` has the prompt and settings of `request`, and a valid model."""
            reply, checksum, stored_settings, _ = calls[key]
            if request.is_model_explicit or key == request.key:
                is_valid_model = reply.drawn == request.model
            else:  # A call with another key made a separate draw from the same mix.
                is_valid_model = reply.drawn in self.prepared.mixer.models
            return (
                is_valid_model and stored_settings == settings and checksum == compute_checksum(reply.drawn)
            )

        if request.key in calls and is_match(request.key) and recorded.claim_key(request.key):
            return calls[request.key].reply
        if content_key in calls and recorded.claim_key(content_key):
            return calls[content_key].reply
        if (orphan_key := await recorded.claim_orphan(list(filter(is_match, calls)))) is not None:
            return calls[orphan_key].reply
        return None

    async def _prefetch_and_start(self) -> None:
        try:
            # All at once: a delay between the calls of a replayed turn could reassign their replies.
            await self.final_answers.prefetch(self.recorded.iter_replies())
            self._start_generation()
        finally:
            self._finish_task()

    def _start_generation(self) -> None:
        """Start the first state. Each answer then starts the state after its own."""
        recorded_steps = (step for step, _ in self.recorded.answers)
        self._start_state(min(recorded_steps, default=self.recorded.first_incomplete_step), [])

    def _finish_task(self) -> None:
        self._pending_task_count -= 1
        if not self._pending_task_count:
            self._on_finish(self)

    def _needs_final_answers(self) -> bool:
        return self.prepared.uses_final or self.prepared.mixer.reads_ancestors

    def _start_state(self, step: int, previous: Sequence[Slot]) -> None:
        """Start state `step` unless it has started. If it has a stored answer, start the next state too."""
        while self._last_started_step < step <= self.state_count:
            self._last_started_step = step
            state = [Slot() for _ in range(self.prepared.experiment.population)]
            self._start_slots(step, range(len(state)), previous, state)
            if any(slot.reply for slot in state):
                step, previous = step + 1, state

    def _start_slots(
        self, step: int, indices: range, previous: Sequence[Slot], state: Sequence[Slot]
    ) -> None:
        """Fill the slots of `state` at `indices` with stored answers, or start tasks that generate them."""
        for index in indices:
            if answer := self.recorded.answers.pop((step, index), None):
                self._fill_slot(state[index], answer, previous)
                state[index].done.set()
            else:
                self._pending_task_count += 1
                self._tasks.start_soon(self._generate_answer, step, index, previous, state, name="answer")

    async def _generate_answer(
        self, step: int, index: int, previous: Sequence[Slot], state: Sequence[Slot]
    ) -> None:
        """Generate and store the answer in slot `index` of `state`, and start the next state.

        The slot is marked done even if the method fails, so that the answers that wait for it can abort.
        """
        turn = MethodTurn(self, step, index, previous)
        try:
            reply, checksum = await self._run_method(turn)
            if turn.ends_trajectory:
                self._end_at_state(step - 1)
                return
            key = compute_answer_key(self.key, step, index)
            answer = RecordedAnswer(key, reply, turn.parents, turn.chats.get(reply.call_key))
            self.backend.store_row("answers", _build_answer_row(turn, answer, checksum))
            self.generated_count += 1
            self.on_answer(step)
            # Only a stopping rule reads the last state, whose thinking can occupy gigabytes.
            if step < self.state_count or self.prepared.experiment.stop:
                if self._needs_final_answers():
                    await self.final_answers.prefetch([reply])
                self._fill_slot(state[index], answer, previous)
                self._start_state(step + 1, state)
        except RequestAborted:
            pass
        finally:
            state[index].done.set()
            self._finish_task()

    async def _run_method(self, turn: MethodTurn) -> tuple[Reply, int]:
        """Return the method's answer for `turn` and the checksum of its text.

        Raises RequestAborted if there is no answer. The cause has then been recorded.
        """
        method = self.prepared.method
        try:
            with current_branch.set(turn.root_branch):
                # `turn` is also the `State` that gives access to the previous answers.
                if turn.step > 1:
                    reply = await method.advance(turn, turn)
                elif column := self.prepared.experiment.initial_answer:
                    # Only the mock problem of a dry run can lack the column.
                    reply = Reply(self.problem.columns.get(column, ""))
                else:
                    reply = await method.start(turn)
                _validate_reply(reply)
                if self.prepared.scores_ancestors and not turn.ends_trajectory:
                    reply = await attach_score(turn, reply)
            checksum = crc32(reply.text.encode())
        except Exception as exception:
            # One unusual reply that crashes a custom method must not end a run that takes days.
            if isinstance(error := get_first_exception(exception), InputError):
                self.backend.stop_run(error)
            elif not turn.dependency_failed and not isinstance(error, CallFailed | RequestAborted):
                return self._handle_crash(turn, error)
            raise RequestAborted from None
        if turn.dependency_failed:  # The method caught the error, and its fallback is not a valid sample.
            raise RequestAborted
        return reply, checksum

    def _handle_crash(self, turn: MethodTurn, error: BaseException) -> tuple[Reply, int]:
        """Record that the method raised `error`, and abort `turn`. A dry run returns an answer instead."""
        columns = {"key": compute_answer_key(self.key, turn.step, turn.slot), **turn.position}
        columns |= {"stage": "generate", "role": "method", "drawn": self.prepared.mixer.models[0]}
        message = plugins.describe_exception(error, self.prepared.experiment.method)
        self.backend.record_failure(columns, "method_error", message)
        raise RequestAborted from None

    def _end_at_state(self, state_count: int) -> None:
        """Handle `turn.end()`. The lowest `state_count` of any slot applies, regardless of arrival order."""
        if state_count < self.state_count:
            experiment = self.prepared.experiment
            answer_count = (state_count - experiment.fork_step) * experiment.population
            self._record_end(state_count, answer_count, "method")

    def _record_end(self, state_count: int, answer_count: int, reason: str) -> None:
        """Store that the trajectory ends early, with `state_count` states and `answer_count` answers."""
        self.state_count, self.ended_early = state_count, True
        columns = {"states": state_count, "answers": answer_count, "reason": reason}
        self.backend.store_row("ends", {"key": self.key, **self.position, **columns})

    def _fill_slot(self, slot: Slot, answer: RecordedAnswer, previous: Sequence[Slot]) -> None:
        """Put `answer` in `slot`, with its chat and its ancestry if the method or the mix needs them."""
        slot.key, slot.reply = answer.key, answer.reply
        if self.prepared.keeps_chats:
            slot.chat = answer.chat
        if self.prepared.mixer.reads_ancestors:
            parents = [ancestor for parent in answer.parents if (ancestor := previous[parent].ancestor)]
            final = self.final_answers.get_final(answer.reply, strict=False)
            score = get_attached_score(answer.reply) if self.prepared.scores_ancestors else None
            slot.ancestor = Ancestor(answer.reply.text, final, answer.reply.drawn, parents, score)


def _build_answer_row(turn: MethodTurn, answer: RecordedAnswer, checksum: int) -> dict[str, object]:
    reply = answer.reply
    return {
        "key": answer.key,
        **turn.position,
        "parents": sorted(answer.parents),
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "drawn": reply.drawn,
        "call_key": reply.call_key,
        "score": reply.score,
        "notes": orjson.dumps(reply.notes).decode() if reply.notes else None,
        "checksum": checksum,
    }


def _validate_reply(reply: object) -> None:
    """Raise an exception if `reply` has a value whose type would make the journal unreadable."""
    if not isinstance(reply, Reply):
        raise TypeError(f"a method must return a Reply, not {type(reply).__name__}")
    if not isinstance(reply.text, str):
        raise ValueError(f"Reply.text must be a str, not {type(reply.text).__name__}")
    if not (reply.score is None or (isinstance(reply.score, float | int) and type(reply.score) is not bool)):
        raise TypeError("Reply.score must be a number. Set it with with_score")
    if not (isinstance(reply.finish_reason, str) and isinstance(reply.drawn, str | None)):
        raise TypeError("Reply.finish_reason and Reply.drawn must be strings")
    if not all(isinstance(part, str) for pair in reply.notes.items() for part in pair):
        raise TypeError("Reply.notes must map strings to strings. Set them with with_notes")
    "".join(reply.notes.values()).encode()  # Raises an exception for a lone surrogate.
