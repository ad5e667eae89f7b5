"""What the importers of program evolution share: one run of such a tool is one tree."""

import re
from collections.abc import Iterable, Iterator, Mapping
from math import inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple

from tts_async.datasets.file_readers import Row
from tts_async.pipeline.importing.experiments import UNKNOWN_MODEL
from tts_async.pipeline.importing.importers.importer import ImportNotes, SeedAllocator

INITIAL_PROGRAM = "initial program", "such a program is an input, not an attempt"
COPIED_PROGRAM = "copied program", "a copy for another island is not a new attempt"


class InitialProgram(NamedTuple):
    code: str | None = None
    score: float | None = None


class TreeLabeler:
    """Assigns a problem and a seed to each run. Runs with equal initial programs share a problem."""

    def __init__(self, method: str, notes: ImportNotes) -> None:
        self._method, self._notes, self._seeds = method, notes, SeedAllocator(notes)
        self._problems: dict[str | int, str] = {}

    def label_rows(
        self, rows: Iterable[Row], path: Path, name: str, initial: InitialProgram, models: Iterable[str]
    ) -> Iterator[Row]:
        """Yield the `rows` of the run in `path` with their labels. A new problem is called `name`."""
        problem, model = self._name_problem(path, name, initial), self._name_setting(path, sorted(models))
        labels = {"benchmark": "programs", "method": self._method, "model": model, "problem": problem}
        seed, best_score = self._seeds.allocate_seed(problem, model), -inf
        for location, cells in rows:
            if cells["score"] is not None:
                best_score = max(best_score, cells["score"])
            yield location, labels | {"seed": seed} | cells
        if initial.score is not None and best_score <= initial.score:
            self._notes.add_sentence(
                f"No program for {problem} (seed {seed}) beat the initial program. That scored "
                f"{initial.score:.4g}, and does not count towards the best score."
            )

    def _name_problem(self, path: Path, name: str, initial: InitialProgram) -> str:
        key = initial.code or len(self._problems)
        if key in self._problems:
            self._notes.add_sentence(
                f"The runs with the initial program of {self._problems[key]} are seeds of that one problem."
            )
        else:
            is_name_free = name and name not in self._problems.values()
            self._problems[key] = name if is_name_free else f"{name} ({len(self._problems) + 1})".strip()
            if not is_name_free:
                self._notes.add_sentence(f"The problem of {path} is named {self._problems[key]}.")
        return self._problems[key]

    def _name_setting(self, path: Path, models: list[str]) -> str:
        """Return the name of the run's only model, or of its mix, which omits prefixes such as "openai/"."""
        if len(models) < 2:
            return models[0] if models else UNKNOWN_MODEL
        name = "+".join(sorted(model.rpartition("/")[2] for model in models))
        return self._seeds.name_setting(path, name, self._method, models)


def resolve_parent(parent_id: str | None, originals: Mapping[str, str | None]) -> str | None:
    """Return the generated program that `parent_id` stands for, or None for the initial program.

    `originals` maps each copy to its source, and each initial program to None.
    """
    for _ in originals:  # The bound ends a cycle of copies.
        if parent_id is None or parent_id not in originals:
            break
        parent_id = originals[parent_id]
    return parent_id


def format_program(code: str | None, language: str | None) -> str:
    """Return `code` as a Markdown code block, or the empty string if there is none."""
    if not code:
        return ""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language or ''}\n{code.rstrip()}\n{fence}"


def get_finite_number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and isfinite(value) else None
