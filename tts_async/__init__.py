"""Run sequential test-time scaling experiments, and find the attractors they get stuck in."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tts_async.api import run as run
    from tts_async.api import run_async as run_async
    from tts_async.api import solve as solve
    from tts_async.api import solve_async as solve_async
    from tts_async.commands.compare import compare as compare
    from tts_async.datasets.problem import Problem as Problem
    from tts_async.errors import Halted as Halted
    from tts_async.errors import InputError as InputError
    from tts_async.errors import TtsError as TtsError
    from tts_async.graders.grader import Grader as Grader
    from tts_async.graders.judge import Judge as Judge
    from tts_async.graders.judge import JudgeQuestion as JudgeQuestion
    from tts_async.methods.method import Candidate as Candidate
    from tts_async.methods.method import Method as Method
    from tts_async.methods.method import Reply as Reply
    from tts_async.methods.method import State as State
    from tts_async.methods.method import Turn as Turn
    from tts_async.methods.mixing import Ancestor as Ancestor
    from tts_async.methods.mixing import Draw as Draw
    from tts_async.pipeline.analysis.search.attractors import Attractor as Attractor
    from tts_async.pipeline.analysis.search.attractors import find_attractors as find_attractors
    from tts_async.pipeline.analysis.search.candidates import SearchLimitError as SearchLimitError
    from tts_async.pipeline.solution import Solution as Solution
    from tts_async.sandbox.execution import Execution as Execution
    from tts_async.sandbox.execution import run_code as run_code
    from tts_async.score import Score as Score
    from tts_async.store.run import Run as Run
    from tts_async.store.run import open_run as open_run

# Imported on first use, so that the command line starts without Polars or NumPy.
_EXPORTS = {
    "pipeline.analysis.search.attractors": ("Attractor", "find_attractors"),
    "pipeline.analysis.search.candidates": ("SearchLimitError",),
    "api": ("run", "run_async", "solve", "solve_async"),
    "commands.compare": ("compare",),
    "errors": ("Halted", "InputError", "TtsError"),
    "graders.grader": ("Grader",),
    "graders.judge": ("Judge", "JudgeQuestion"),
    "score": ("Score",),
    "methods.method": ("Candidate", "Method", "Reply", "State", "Turn"),
    "methods.mixing": ("Ancestor", "Draw"),
    "datasets.problem": ("Problem",),
    "pipeline.solution": ("Solution",),
    "sandbox.execution": ("Execution", "run_code"),
    "store.run": ("Run", "open_run"),
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _EXPORTS.values() for name in names)

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"tts_async.{module}"), name)
        raise AttributeError(f"module 'tts_async' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
