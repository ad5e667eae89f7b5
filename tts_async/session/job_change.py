"""A job that is about to be applied to a run, and what that run's stored calls depend on."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from tts_async.config.job import Job
from tts_async.datasets.problem import Problem
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS

type ProblemIndex = Mapping[tuple[str, str], Problem]  # By benchmark and id.


@dataclass(frozen=True, kw_only=True)
class JobChange:
    """The stored state of `run`, and the job, prompts, code digests and problems that would replace it."""

    run: Run
    dependencies: pl.DataFrame  # The result of `read_dependencies(run)`.
    old_problems: ProblemIndex
    new_job: Job
    new_prompts: Mapping[str, str]
    new_digests: Mapping[str, str]  # Keyed as in `Manifest.sources`.
    new_problems: ProblemIndex

    @property
    def old_job(self) -> Job:
        return self.run.manifest.job

    def get_problem_versions(self, benchmark: str, problem_id: str) -> tuple[Problem, Problem] | None:
        """Return the old and the new version of a problem, or None unless both exist."""
        old, new = (
            self.old_problems.get((benchmark, problem_id)),
            self.new_problems.get((benchmark, problem_id)),
        )
        return (old, new) if old and new else None


def read_dependencies(run: Run) -> pl.DataFrame:
    """Return what the stored generation calls of `run` depend on.

    There is one row for each combination of experiment, problem, prompt (`role`) and model (`drawn`).
    """
    calls = run.calls().filter(pl.col("stage") == "generate")
    return calls.select(*EXPERIMENT_COLUMNS, "problem", "role", "drawn").unique().collect(engine="streaming")
