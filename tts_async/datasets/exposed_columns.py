"""The allowlist `expose_columns`, which decides what a method may read of a problem's other columns."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from tts_async.datasets.columns import format_quoted_list
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError

MISSING_COLUMN_MESSAGE = "The problem has no column"


class ExposedColumns(dict[str, Any]):
    """The value of `turn.columns`.

    Every lookup of a column that exists but is not exposed raises InputError. A default value in its place
    would silently change the method's prompts.
    """

    def __init__(self, problem: Problem) -> None:
        allowed = problem.columns if problem.exposed_columns is None else problem.exposed_columns
        super().__init__((name, value) for name, value in problem.columns.items() if name in allowed)
        self._problem = problem

    def __contains__(self, name: object) -> bool:
        is_exposed = super().__contains__(name)
        if not is_exposed and name in self._problem.columns:
            setting = _format_setting(self._problem.benchmark, [*(self._problem.exposed_columns or ()), name])
            raise InputError(
                f"turn.columns has no {name!r}, because methods see only the columns that the job exposes. "
                f"If it does not reveal the gold answer, set {setting}."
            )
        return is_exposed

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            available = ", ".join(self) or "none"
            raise KeyError(f"{MISSING_COLUMN_MESSAGE} {name!r}. Available columns: {available}")
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default


def expose_columns(
    problems: Sequence[Problem], names: tuple[str, ...] | None, read_names: Collection[str]
) -> None:
    """Set `exposed_columns` of `problems`, which belong to one benchmark, to its setting `names`.

    `read_names` are the columns that the source code of its methods reads, with "*" for a computed name or an
    iteration. Raise InputError if one of `names` does not exist, or if a method would miss a column.
    """
    for problem in problems:
        problem.exposed_columns = names or ()
    if not problems or not (names or read_names):
        return
    benchmark = problems[0].benchmark
    available = dict.fromkeys(name for problem in problems for name in problem.columns)
    if unknown := [name for name in names or () if name not in available]:
        fix = f"Choose from {format_quoted_list(available)}." if available else "Remove expose_columns."
        raise InputError(
            f"benchmarks.{benchmark}.expose_columns: the problems have no column {unknown[0]!r} besides "
            f"their question and answer. {fix}"
        )
    hidden = [name for name in available if name in read_names and name not in (names or ())]
    if hidden or (available and names is None and "*" in read_names):
        raise InputError(
            "A method reads turn.columns, which contains only the columns that the job exposes. List those "
            f"that do not reveal the gold answer: {_format_setting(benchmark, [*(names or ()), *hidden])}. "
            f"The problems have {format_quoted_list(available)}."
        )


def _format_setting(benchmark: str, names: Sequence[object]) -> str:
    return f"expose_columns = {json.dumps(names, ensure_ascii=False)} under [benchmarks.{benchmark}]"
