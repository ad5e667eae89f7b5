"""Mixing policies, which choose the model for each call. Built-in and custom policies share one interface."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tts_async import plugins
from tts_async.errors import InputError


@dataclass(frozen=True, slots=True, eq=False)
class Ancestor:
    """An earlier answer from which the current call descends."""

    text: str
    final: str | None  # The normalised final answer, or None if the text has none.
    drawn: str | None  # The model that generated it.
    parents: Sequence[Ancestor]
    score: float | None = None  # The value from `turn.evaluate_answer`, if the benchmark gives feedback.


@dataclass(frozen=True, slots=True)
class Draw:
    """The input of a mixing policy: a call whose model has to be chosen."""

    models: Sequence[str]  # The primary model is first.
    step: int  # Starts at 1.
    slot: int  # Starts at 0.
    role: str  # The name of the prompt.
    states: int
    population: int
    parents: Sequence[Ancestor]
    options: Mapping[str, Any]

    @property
    def progress(self) -> float:
        """The position in the trajectory, rising linearly from 0 at its first answer to 1 at its last."""
        last_index = self.states * self.population - 1
        return ((self.step - 1) * self.population + self.slot) / last_index if last_index else 0.0


# Returns one weight for each model in `Draw.models`.
type Policy = Callable[[Draw], Sequence[float]]


def compute_concentrated_weights(draw: Draw, concentration: float) -> list[float]:
    """Return weights that are uniform at `concentration` 0, and select only the primary model at 1."""
    count = len(draw.models)
    return [(1 + (count - 1) * concentration) / count] + [(1 - concentration) / count] * (count - 1)


def compute_escape_weights(draw: Draw) -> Sequence[float]:
    """Mix all models while the final answer is stalled. Otherwise, and in the last states, use the primary.

    This is the `escape` policy, an extension that is not in the paper.
    """
    is_closing = draw.step > draw.states - draw.options.get("closing_states", max(1, draw.states // 10))
    is_stalled = _is_stalled(draw.parents, draw.options.get("patience", 2))
    return compute_concentrated_weights(draw, 0.0 if is_stalled and not is_closing else 1.0)


def _is_stalled(generation: Sequence[Ancestor], generation_count: int) -> bool:
    """Return whether one final answer has a majority in each of the last `generation_count` generations.

    The latest is `generation`, and each earlier one consists of the parents of the one after it.
    """
    majority_answers = set()
    for _ in range(generation_count):
        if not generation:
            return False
        final, vote_count = Counter(answer.final for answer in generation).most_common(1)[0]
        if 2 * vote_count <= len(generation):
            return False
        majority_answers.add(final)
        generation = list(dict.fromkeys(parent for answer in generation for parent in answer.parents))
    return len(majority_answers) == 1


ESCAPE_OPTIONS = ("patience", "closing_states")
BUILTIN_POLICIES: dict[str, Policy] = {"escape": compute_escape_weights}


def resolve_policy(reference: str, options: Mapping[str, Any]) -> Policy:
    """Return the built-in or custom policy that `reference` names. A built-in's `options` are validated."""
    if reference == "escape":
        for key, value in options.items():
            if key not in ESCAPE_OPTIONS or type(value) is not int or value < 1:
                raise InputError(
                    f"escape takes the options {' and '.join(ESCAPE_OPTIONS)}, each a positive integer."
                )
    return plugins.resolve_reference(reference, BUILTIN_POLICIES, "mixing policy")
