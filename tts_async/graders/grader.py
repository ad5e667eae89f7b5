"""The interface that built-in and custom graders implement."""

from abc import ABC, abstractmethod

from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import extract_final_answer
from tts_async.graders.programs import normalize_answer
from tts_async.score import GraderResult


class Grader(ABC):
    """The base class of graders.

    Each distinct final answer to a problem is graded once, so results must depend only on the arguments.
    """

    @abstractmethod
    def is_correct(self, final: str, problem: Problem) -> GraderResult:
        """Return whether `final` is a correct answer to `problem`, or a number or `Score` that rates it.

        An exception gives the outcome `error`.
        """

    def extract(self, text: str, finish_reason: str | None) -> str | None:
        """Return the final answer in a reply's visible `text`, or None, which counts as incorrect."""
        return extract_final_answer(text, finish_reason)

    def canonical(self, final: str) -> str:
        """Return a text that is equal for all answers equivalent to `final`.

        Votes are counted by this text, so it must not depend on the gold answer.
        """
        return normalize_answer(final)

    def for_problem(self, problem: Problem) -> Grader:
        """Return the grader whose `extract` reads the replies to `problem`, such as by its options."""
        return self

    def can_grade(self, problem: Problem) -> bool:
        """Return whether `problem` can be graded. If not, its answers get the outcome `no_gold`."""
        return problem.gold is not None

    def prepare(self) -> None:  # noqa: B027
        """Do slow imports and loading. This runs once per worker process, outside the time limit."""
