"""Lookup of graders by the name in a job. Importing this module does not load SymPy or Reasoning Gym."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tts_async import plugins
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.graders.amo import Amo
from tts_async.graders.arc import Arc
from tts_async.graders.choice import Auto, Choice
from tts_async.graders.code import Code, ImportedProgram
from tts_async.graders.final_answer import find_answer_blocks, find_last_box
from tts_async.graders.games import Games
from tts_async.graders.grader import Grader
from tts_async.graders.judge import Judge
from tts_async.graders.math import Math
from tts_async.graders.programs import extract_program
from tts_async.score import GraderResult
from tts_async.utils.hashing import stable_hash

_BUILT_IN_GRADERS: dict[str, object] = {
    "auto": Auto,
    "choice": Choice,
    "math": Math,
    "judge": Judge,
    "amo": Amo,
    "games": Games,
    "arc": Arc,
    "code": Code,
    "program": ImportedProgram,
}
_SOURCE_PATTERNS = ("graders/*.py", "sandbox/*.py", "datasets/code_tests.py", "score.py")
_LIBRARIES = ("pint", "latex2sympy2-extended", "sympy", "reasoning-gym")


class FunctionGrader(Grader):
    """An adapter for a custom grader that is a plain function."""

    def __init__(self, function: Callable[[str, Problem], GraderResult]) -> None:
        self._function = function

    def is_correct(self, final: str, problem: Problem) -> GraderResult:
        return self._function(final, problem)

    def for_problem(self, problem: Problem) -> Grader:
        return _ProgramFunctionGrader(self._function) if problem.gold is None else self


class _ProgramFunctionGrader(FunctionGrader):
    """A function without a gold answer. It receives a reply's program, unless the reply marks an answer."""

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        is_marked = find_last_box(text) or find_answer_blocks(text)
        program = extract_program(text, finish_reason) if "```" in text and not is_marked else None
        return program or super().extract(text, finish_reason)


def check_grader(name: str, judge: str | None = None) -> None:
    """Raise InputError if the grader `name` cannot be built, or needs a `judge` model and has none."""
    grader = build_grader(name)
    if isinstance(grader, Judge) and judge is None:
        raise InputError(f"The grader {name} needs a judge model. Set judge to a name under [models].")


def build_grader(name: str) -> Grader:
    """Return the grader for `name`, which is a built-in name or a `file.py:name` reference."""
    definition = plugins.resolve_reference(name, _BUILT_IN_GRADERS, "grader")
    if isinstance(definition, type) and issubclass(definition, Grader):
        try:
            return definition()
        except Exception as error:
            raise InputError(
                f"{plugins.describe_exception(error, name)}\n"
                "A Grader subclass defines is_correct, and its constructor takes no arguments."
            ) from error
    if (
        inspect.isfunction(definition)
        and _accepts_two_arguments(definition)
        and not inspect.iscoroutinefunction(definition)
    ):
        return FunctionGrader(definition)
    raise InputError(
        f"{name} is not a grader. Write `def {plugins.get_short_name(name)}(final, problem) -> bool`, "
        "or a subclass of tts_async.Grader."
    )


def compute_grader_version(name: str) -> int | None:
    """Return a hash of all code that could change a verdict of the grader `name`, without running it.

    Return None if the file of a custom grader cannot be read.
    """
    if not plugins.is_custom(name):
        return stable_hash(name, _hash_built_in_graders())
    with suppress(OSError):
        return stable_hash(
            plugins.get_short_name(name),
            _hash_built_in_graders(),
            plugins.hash_source_files(plugins.get_file_path(name)),
        )
    return None


@cache
def _hash_built_in_graders() -> int:
    """Return a hash of the source files that grading runs, and of the versions of the grading libraries."""
    versions = []
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(version(library))
    files = sorted(file for pattern in _SOURCE_PATTERNS for file in Path(__file__).parents[1].glob(pattern))
    return stable_hash([file.read_text("utf-8") for file in files], versions)


def _accepts_two_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind("final", "problem")
    except TypeError:
        return False
    return True
