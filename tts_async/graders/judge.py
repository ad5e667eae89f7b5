"""The `judge` grader, whose verdicts come from a model."""

import re
from typing import NamedTuple

from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import extract_stated_answer
from tts_async.graders.layout import normalize_layout
from tts_async.graders.math import Math
from tts_async.score import GraderResult
from tts_async.utils.hashing import stable_hash

_VERDICT_IN_ANSWER = re.compile(r"verdict[\W_]{0,9}(?:in|not )?correct", re.IGNORECASE)
_VERDICT = re.compile(
    # The verdict ends its line or its sentence.
    r"(?:verdict[*_\s]{0,9}:|\A)[*_\s]{0,9}(in|not )?correct(?:[*_.\t\r ]*+$|[*_]{0,9}(?:[.!]\s| [-–—(]))"
    # A quoted verdict must be alone on its line, because the prompt's instruction quotes both verdicts.
    r"|^[^\w\n]{0,9}verdict[^\w\n]{1,9}(in|not )?correct[^\w\n?]{0,9}$",
    re.IGNORECASE | re.MULTILINE,
)


class JudgeQuestion(NamedTuple):
    """What to ask the judge about one reply."""

    prompt: str  # The name of a prompt file.
    shown: str  # The part of the reply that the judge sees.
    same_as: str  # Answers to one problem share a verdict if this text is equal.


class Judge(Math):
    """A grader that asks the benchmark's `judge` model instead of calling `is_correct`.

    Final answers are extracted and grouped as by the `math` grader.
    """

    def question(
        self, text: str, finish_reason: str | None, problem: Problem, *, whole_reply: bool, audit: bool
    ) -> JudgeQuestion | bool:
        """Return the question for the judge about the reply `text`, or a verdict if no judge is needed.

        With `whole_reply`, the judge sees all of `text` instead of its final answer. With `audit`, even an
        exact match with the gold answer goes to the judge.
        """
        if not text.strip():
            return False
        if whole_reply:
            return JudgeQuestion("judge_reply", text, text)
        # The judge must see the answer that is voted on, so a subclass's `extract` applies here too.
        has_custom_extract = type(self).extract is not Math.extract
        extract = self.for_problem(problem).extract if has_custom_extract else extract_stated_answer
        if final := extract(text, finish_reason):
            # A custom `verdict` may have its own scale, on which a match does not score 1.
            needs_judge = audit or type(self).verdict is not Judge.verdict
            if not needs_judge and normalize_layout(final) in map(normalize_layout, problem.golds or [""]):
                return True
            return JudgeQuestion("judge_answer", final, normalize_layout(final))
        if finish_reason == "length":
            return False
        return JudgeQuestion("judge_reply", text, text)

    def values(self, question: JudgeQuestion, problem: Problem) -> dict[str, str]:
        """Return the values of the placeholders in the prompt of `question`."""
        return {
            "question": problem.question,
            "gold": "\nor\n".join((problem.gold or "", *problem.accepted)),
            # Mask verdicts in the reply: if the judge quoted one, it would be parsed as the judge's.
            "answer": _VERDICT_IN_ANSWER.sub("[the student's own marking]", question.shown),
            # A text cannot contain its own hash, so the reply cannot forge the closing delimiter.
            "fence": f"DATA-{stable_hash(question.shown):016x}",
        }

    def verdict(self, reply: str, finish_reason: str | None) -> GraderResult | None:
        """Return the verdict in the judge's `reply`, or None if it is missing, ambiguous or truncated.

        A subclass may return a number or a `Score`. Its feedback defaults to `reply`.
        """
        # The groups capture only "in" or "not", so a match without them means correct.
        verdicts = {not any(verdict.groups()) for verdict in _VERDICT.finditer(reply)}
        return verdicts.pop() if len(verdicts) == 1 and finish_reason != "length" else None
