"""The trajectory of an experiment with `stop = "agreement"`."""

from collections.abc import Sequence
from contextlib import suppress

from tts_async.config.job import Experiment
from tts_async.methods.stopping_rules import Vote, count_required_samples, has_converged
from tts_async.models.types import RequestAborted
from tts_async.pipeline.generation.fork_trajectory import ForkTrajectory
from tts_async.pipeline.generation.trajectory import Trajectory
from tts_async.pipeline.generation.turn import Slot


class EarlyStoppingTrajectory(Trajectory):
    """A trajectory that generates its answers in waves, and applies the stopping rule after each wave.

    The rule sees only complete waves, because short replies arrive first. If an answer fails, the decision
    waits until a later run has generated it. A resume repeats the same waves with the stored answers.
    """

    def _start_state(self, step: int, previous: Sequence[Slot]) -> None:
        """Do nothing: only the stopping rule may start the next state."""

    def _start_generation(self) -> None:
        self._pending_task_count += 1
        self._tasks.start_soon(self._run_waves, name="waves")

    async def _run_waves(self) -> None:
        is_independent = self.prepared.experiment.states == 1
        try:
            with suppress(RequestAborted):
                await (self._sample_until_decided() if is_independent else self._advance_until_converged())
        finally:
            self._finish_task()

    async def _sample_until_decided(self) -> None:
        """Generate waves of independent samples until the vote is decided or the state is full."""
        population = self.prepared.experiment.population
        state: list[Slot] = []
        votes: list[Vote] = []
        while (required_count := min(count_required_samples(votes), population)) > len(votes):
            wave = range(len(votes), required_count)
            state += (Slot() for _ in wave)
            self._start_slots(1, wave, [], state)
            votes += await self._collect_votes(state[wave.start :])
        if len(votes) < population:
            self._record_end(1, len(votes), "agreement")

    async def _advance_until_converged(self) -> None:
        """Generate one state at a time until the final answers converge or the last state is complete."""
        population = self.prepared.experiment.population
        state: list[Slot] = []
        votes_by_state: list[list[Vote]] = []
        for step in range(1, self.state_count + 1):
            previous, state = state, [Slot() for _ in range(population)]
            self._start_slots(step, range(population), previous, state)
            votes_by_state.append(await self._collect_votes(state))
            if step < self.state_count and has_converged(votes_by_state):
                self._record_end(step, step * population, "agreement")
                return

    async def _collect_votes(self, wave: Sequence[Slot]) -> list[Vote]:
        """Return the vote of each slot in `wave`. Raise RequestAborted if any answer failed."""
        votes: list[Vote] = []
        for slot in wave:
            await slot.done.wait()
            if slot.reply is None:
                raise RequestAborted
            votes.append(await self.extractor.read_vote(self.prepared.grader_name, self.problem, slot.reply))
        return votes


def get_trajectory_class(experiment: Experiment) -> type[Trajectory]:
    if experiment.fork:
        return ForkTrajectory
    return EarlyStoppingTrajectory if experiment.stop else Trajectory
