"""Synchronous access to final answers, which `turn.final` and mixing policies need."""

from collections.abc import Iterable

from tts_async.datasets.problem import Problem
from tts_async.graders.programs import normalize_answer
from tts_async.methods.method import Reply
from tts_async.pipeline.grading.final_answer_extractor import Extraction, FinalAnswerExtractor, GraderError
from tts_async.pipeline.grading.process_pool import GraderTask


class FinalAnswerCache:
    """The final answers of one trajectory's replies.

    The trajectory awaits `prefetch` for each reply before a method or a policy can see it. Reading a final
    answer then blocks the event loop only if it was not prefetched, as for a reply that the method built.
    """

    def __init__(self, extractor: FinalAnswerExtractor, grader: str, problem: Problem) -> None:
        self._extractor, self._grader, self._problem = extractor, grader, problem
        self._extractions: dict[int, Extraction] = {}  # By hash, so that no text is kept alive.

    async def prefetch(self, replies: Iterable[Reply]) -> None:
        """Extract the final answers of those `replies` that would block the event loop."""
        tasks = {
            task.key: task
            for task in map(self._create_task, replies)
            if task.key not in self._extractions
            and not self._extractor.can_extract_inline(self._grader, task.text)
        }
        if tasks:
            extractions = await self._extractor.extract_batch(list(tasks.values()))
            self._extractions.update(zip(tasks, extractions, strict=True))

    def get_final(self, reply: Reply, *, strict: bool) -> str | None:
        """Return the normalised final answer of `reply`, or None if it has none.

        If the grader fails, raise GraderError if `strict`, and otherwise report it and return None.
        """
        task = self._create_task(reply)
        extraction = self._extractions.get(task.key) or self._extractor.extract_blocking(task)
        if strict and extraction.failure:
            raise GraderError(extraction.failure.detail)
        final = self._extractor.resolve_final(self._problem, extraction)
        return final and normalize_answer(final)

    def _create_task(self, reply: Reply) -> GraderTask:
        text, finish_reason = reply.text, reply.finish_reason
        key = hash((text, finish_reason))
        return GraderTask(self._grader, "extract", text, self._problem, finish_reason, key)
