"""The `Method` base class and the interfaces that a method uses, for built-in and custom methods alike."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Protocol, Self

from tts_async.messages import ToolCall
from tts_async.sandbox.execution import Execution
from tts_async.score import Score
from tts_async.utils.compact_text import CompactField

# A typed function whose docstring describes it to the model, or "python" for the sandbox.
type ToolLike = Callable[..., Any] | Literal["python"]


@dataclass(frozen=True)
class Reply:
    """A model's reply. In a prompt or an f-string, it is formatted as its `text`."""

    text: CompactField = CompactField()  # noqa: RUF009
    thinking: CompactField = CompactField("")  # noqa: RUF009
    finish_reason: str = "stop"
    drawn: str | None = None  # The model that generated it.
    call_key: int | None = None
    score: float | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    # One per sampled token, including thinking. None unless the model has `logprobs = true`.
    logprobs: Sequence[float] | None = field(default=None, repr=False)
    tool_calls: tuple[ToolCall, ...] = ()  # In the result of `ask`, only calls beyond `max_tool_rounds`.
    reasoning_details: str | None = field(default=None, repr=False)  # As in `Message`.

    def __str__(self) -> str:
        return self.text

    @property
    def confidence(self) -> float | None:
        """The geometric mean of the token probabilities, or None without `logprobs`."""
        return math.exp(math.fsum(self.logprobs) / len(self.logprobs)) if self.logprobs else None

    def with_notes(self, **notes: object) -> Self:
        """Return a copy with `notes` added as strings. They are stored, and the next state can read them."""
        return replace(self, notes={**self.notes, **{name: str(note) for name, note in notes.items()}})

    def with_score(self, score: float) -> Self:
        """Return a copy with `score`, which `Method.output` receives as `Candidate.score`."""
        return replace(self, score=float(score))


@dataclass(frozen=True, slots=True)
class Candidate:
    """The view of an answer that `Method.output` receives."""

    slot: int
    final: str | None  # The canonical form of the final answer, or None if there is none.
    score: float | None


class Asker(Protocol):
    """An object that calls a model. `using` and `after` return a new one, so they can be chained."""

    def ask(self, prompt: str, /, **values: object) -> Awaitable[Reply]:
        """Send the template named `prompt`, filled with `values`, `question` and `answer_format`."""

    def using(
        self,
        *,
        model: str | None = None,
        tools: Sequence[ToolLike] | None = None,
        prefill: str | None = None,
        **settings: object,
    ) -> Asker:
        """Return an `Asker` that calls `model` instead of the drawn model, with `settings` overridden.

        The model may call `tools`, which replace its own. Its reply starts with `prefill`.
        """

    def continue_reply(
        self, reply: Reply, text: str = "", *, thinking: bool | None = None
    ) -> Awaitable[Reply]:
        """Append `text` to `reply`, have its model continue from there, and return the whole reply.

        With `thinking`, the thinking is continued and the old text is discarded. That is the default if
        `reply` has thinking.
        """

    def after(self, reply: Reply) -> Asker:
        """Return an `Asker` that continues the chat which produced `reply`."""


class Turn(Asker, Protocol):
    """The context in which a method generates one answer: slot `slot` (from 0) of state `step` (from 1)."""

    step: int
    slot: int

    @property
    def question(self) -> str: ...

    @property
    def columns(self) -> Mapping[str, Any]:
        """The other columns of the problem's row, except those that reveal the gold answer."""

    def final(self, reply: Reply) -> str | None:
        """Return the final answer that the grader extracts from `reply`, normalised but not graded.

        Raises an exception if a custom grader crashes or exceeds its time limit.
        """

    def score_reply(self, reply: Reply, *, model: str) -> Awaitable[float]:
        """Return the score that the reward model `model` gives to `reply` as an answer to the question."""

    def evaluate_answer(self, reply: Reply) -> Awaitable[Score]:
        """Return the result for `reply` of the public tests, or of a grader with `expose_grader`."""

    def run_code(self, source: str, stdin: str = "") -> Awaitable[Execution]:
        """Run the Python program `source` in the sandbox. A resume reuses the result."""

    def sample(self, population: int, count: int) -> list[int]:
        """Return `count` distinct pseudorandom integers below `population`, seeded by the position."""

    def once[T](self, function: Callable[..., T | Awaitable[T]], /, *arguments: object) -> Awaitable[T]:
        """Run `function(*arguments)`. A resume reuses the result, stored as JSON."""

    def end(self) -> Reply:
        """End the trajectory at the previous state. `advance` must return the result."""


class State(Protocol):
    """The answers of the previous state, some of which may still be in progress."""

    def __len__(self) -> int: ...

    def __getitem__(self, slot: int) -> Awaitable[Reply]:
        """Wait for the answer in `slot`, and record it as a parent of this turn's answer."""

    async def peek(self) -> list[Reply]:
        """Wait for all answers, without recording them as parents."""


@dataclass(frozen=True)
class Method:
    """A test-time scaling method. `start`, `advance` and `output` are the paper's f_s, f_r and f_o.

    The `Turn` handles resuming, model mixing and the budget, so a method does not have to.
    """

    # The sizes that a job may set for this method, each with its default.
    sizes: ClassVar[Mapping[str, int]] = {"states": 60}
    # Whether the method has one state, whose answers are independent samples. If so, a larger population
    # extends a smaller one, and the samples are the baseline and the control of the sequential methods.
    independent: ClassVar[bool] = False

    population: int = 1
    parents: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)

    async def start(self, turn: Turn) -> Reply:
        """Return one answer of the first state."""
        return await turn.ask("answer")

    async def advance(self, turn: Turn, previous: State) -> Reply:
        """Return one answer of the state after `previous`. Required unless the method has one state."""
        raise TypeError(f"{type(self).__name__} has several states, so it must define advance")

    def output(self, state: Sequence[Candidate]) -> Sequence[Candidate]:
        """Return the candidates from which the output of `state` is drawn uniformly."""
        return state
