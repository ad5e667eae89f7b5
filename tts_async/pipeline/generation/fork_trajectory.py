"""The trajectory of a fork, which continues its source's prefix if the prefix satisfies `where`."""

from collections import Counter
from itertools import chain
from math import inf

from tts_async import plugins
from tts_async.config.job import SCORE_TOLERANCE, STALL_STATES, Fork
from tts_async.methods.method import Candidate, Reply
from tts_async.pipeline.generation.trajectory import Trajectory
from tts_async.score import Score
from tts_async.utils.hashing import compute_answer_key


class ForkTrajectory(Trajectory):
    """A trajectory whose `recorded` answers include its source's, which it reads but does not store.

    A fork that is not selected ends with no answers, so a resume does not decide it again.
    """

    def _start_generation(self) -> None:
        fork = self.prepared.experiment.fork
        if fork is None or self.recorded.turns or any(step > fork.state for step, _ in self.recorded.answers):
            super()._start_generation()
        else:
            self._pending_task_count += 1
            self._tasks.start_soon(self._start_if_selected, fork, name="fork")

    async def _start_if_selected(self, fork: Fork) -> None:
        try:
            if self._get_state(fork.state) is None:
                self._record_end(fork.state, 0, "source_ended")
            elif fork.where == "all" or await self._is_selected(fork):
                super()._start_generation()
            else:
                self._record_end(fork.state, 0, "not_selected")
        except Exception as error:  # A custom grader or output function failed. A resume tries again.
            columns = {"key": compute_answer_key(self.key, fork.state + 1, 0), **self.position}
            columns |= {"step": fork.state + 1, "slot": 0, "stage": "generate", "role": "fork"}
            message = f'Cannot evaluate where = "{fork.where}": {error!r}'
            self.backend.record_failure(
                columns | {"drawn": self.prepared.mixer.models[0]}, "method_error", message
            )
        finally:
            self._finish_task()

    def _get_state(self, step: int) -> list[Reply] | None:
        """Return the source's answers at `step`, or None if it ended before completing that state."""
        slots = range(self.prepared.experiment.population)
        state = [answer.reply for slot in slots if (answer := self.recorded.answers.get((step, slot)))]
        return state if len(state) == len(slots) else None

    async def _is_selected(self, fork: Fork) -> bool:
        """Return whether the prefix is stalled or stuck, as `fork.where` requires."""
        if plugins.is_custom(self.prepared.grader_name) and not self.prepared.benchmark.judge:
            scores = [
                [await self._grade_reply(reply) for reply in self._get_state(step) or ()]
                for step in range(1, fork.state + 1)
            ]
            if any(score and score.passed is None for state in scores for score in state):
                return _has_plateaued(scores)
        modes = [await self._find_mode(fork.state - offset) for offset in range(STALL_STATES)]
        vote, reply = modes[0]
        if vote is None or any(other_vote != vote for other_vote, _ in modes):
            return False
        if fork.where == "stalled":
            return True
        score = await self._grade_reply(reply)
        return score is not None and score.passed is False

    async def _find_mode(self, step: int) -> tuple[str | None, Reply]:
        """Return the most common final answer of the source's outputs at `step`, and a reply that has it."""
        state, grader = self._get_state(step) or [], self.prepared.grader_name
        candidates = [
            Candidate(slot, await self.extractor.read_vote(grader, self.problem, reply), reply.score)
            for slot, reply in enumerate(state)
        ]
        outputs = [item for item in self.prepared.source_method.output(candidates) if item.final]
        counts = Counter(candidate.final for candidate in outputs)
        mode = max(outputs, key=lambda candidate: counts[candidate.final], default=None)
        return (mode.final, state[mode.slot]) if mode else (None, state[0])

    async def _grade_reply(self, reply: Reply) -> Score | None:
        """Return the grade of `reply`, or None if it has no final answer. Raises GraderError."""
        return await self.extractor.score_reply(self.prepared.grader_name, self.problem, reply)


def _has_plateaued(states: list[list[Score | None]]) -> bool:
    """Return whether the best score so far is the same at each of the last `STALL_STATES` of `states`."""
    values = [[score.value for score in state if score and score.value is not None] for state in states]
    if not (all_values := list(chain.from_iterable(values))):
        return True
    best, earlier_best = max(all_values), max(chain.from_iterable(values[: 1 - STALL_STATES]), default=-inf)
    return best - earlier_best <= SCORE_TOLERANCE * min(abs(best), best - min(all_values))
