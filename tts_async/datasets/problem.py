"""The `Problem` type, and seeded sampling of problems."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from tts_async.messages import Message
from tts_async.utils.hashing import stable_hash

# `B`, `AC`, `A, C`, `(k)` or `\text{(B)}`. Letters after J need parentheses, because N and R also name sets.
_LETTER_GOLD = re.compile(
    r"(?:\\text\w*\{)?(?:\([A-Za-z]\)|(?=[A-J])"
    + "".join(f"(?:{letter}(?:, ?)?)?" for letter in "ABCDEFGHIJ")
    + r")\}?"
)
_OPTION_LABEL = re.compile(r"(?<!\S)\(?[A-J][.)] ")


# Instances are never modified, but `frozen=True` would make loading a file 20% slower.
@dataclass(unsafe_hash=True, slots=True)
class Problem:
    """A question and the data needed to grade it. Methods never receive it, so they cannot read `gold`."""

    benchmark: str
    id: str
    question: str
    gold: str | None = None
    # True if the question says how to write the final answer, so that prompts must not ask for \boxed{}.
    own_format: bool = False
    # JSON data that the benchmark's grader needs in addition to the gold answer.
    details: str | None = None
    accepted: tuple[str, ...] = ()  # Correct answers other than `gold`.
    choices: tuple[str, ...] = ()  # The options of a multiple-choice question, in the order it shows them.
    history: tuple[Message, ...] = ()  # Messages to send before the prompt, such as a system message.
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)  # The file's remaining columns.
    # The keys of `columns` that methods may read, or None for all. It comes from the job, and is not stored.
    exposed_columns: tuple[str, ...] | None = field(default=None, compare=False, repr=False)

    @property
    def golds(self) -> tuple[str, ...]:
        """All correct answers: `gold`, followed by `accepted`."""
        return () if self.gold is None else (self.gold, *self.accepted)

    @property
    def is_multiple_choice(self) -> bool:
        """Whether the problem has `choices`, or `gold` is a letter or a labelled option of the question."""
        gold = self.gold or ""
        is_labelled_option = (
            _OPTION_LABEL.match(gold)
            and gold in self.question
            and len(_OPTION_LABEL.findall(self.question)) > 2
        )
        return bool(self.choices or _LETTER_GOLD.fullmatch(gold) or is_labelled_option)

    def to_row(self) -> dict[str, Any]:
        """Return this problem as a row of the `problems` table."""
        return {
            "benchmark": self.benchmark,
            "problem": self.id,
            "question": self.question,
            "gold": self.gold,
            "own_format": self.own_format,
            "details": self.details,
            "accepted": self.accepted or None,
            "choices": self.choices or None,
            "history": [message.to_dict() for message in self.history] or None,
            "columns": orjson.dumps(self.columns, dict).decode() if self.columns else None,
        }

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        return cls(
            benchmark=row["benchmark"],
            id=row["problem"],
            question=row["question"],
            gold=row["gold"],
            own_format=row["own_format"],
            details=row["details"],
            accepted=tuple(row.get("accepted") or ()),
            choices=tuple(row.get("choices") or ()),
            history=tuple(map(Message.from_dict, row.get("history") or ())),
            columns=orjson.loads(row.get("columns") or "{}"),
        )


def shuffle_with_seed[Key: tuple[Any, ...]](keys: Iterable[Key], *seed: object) -> list[Key]:
    """Return `keys`, such as `(benchmark, id)` pairs, in a pseudo-random order determined by `seed`.

    The first n keys are a random sample of size n. A key's rank depends only on the key and `seed`, so a
    larger sample contains every smaller one, regardless of the input order.
    """
    return sorted(keys, key=lambda key: stable_hash(*seed, *key))
