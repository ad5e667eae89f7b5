"""A job together with its prompts and problems, loaded and validated before any request is sent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from tts_async import plugins
from tts_async.config.job import Experiment, Job
from tts_async.config.prompts import Prompts, load_prompts
from tts_async.config.shard import Shard
from tts_async.datasets.exposed_columns import expose_columns
from tts_async.datasets.loader import is_available_locally, load_problems_with_notes, resolve_grader
from tts_async.datasets.problem import Problem, shuffle_with_seed
from tts_async.errors import InputError
from tts_async.graders.registry import check_grader
from tts_async.sandbox.execution import check_sandbox
from tts_async.session.stored_trajectories import check_stored_answers
from tts_async.store.schemas import EXPERIMENT_COLUMNS, FILE_TABLES
from tts_async.store.snapshot import to_arrow, to_frame
from tts_async.utils.hashing import compute_trajectory_key, stable_hash

MAX_TRAJECTORIES = 10_000_000


@dataclass(frozen=True)
class JobInputs:
    job: Job
    prompts: Prompts
    problems: Mapping[str, list[Problem]]  # By benchmark. All of the job's problems, even with a `shard`.
    shard: Shard | None = None
    notes: Mapping[str, list[str]] = field(default_factory=dict)  # How each benchmark's file was parsed.

    def format_notes(self, *benchmarks: str) -> list[str]:
        return [f"{name}: {note}" for name in benchmarks for note in self.notes.get(name, ())]

    def index_problems(self) -> dict[tuple[str, str], Problem]:
        """Return all problems by benchmark and id."""
        return {
            (problem.benchmark, problem.id): problem
            for problems in self.problems.values()
            for problem in problems
        }

    def select_problem_ids(self, benchmark: str, shards: Sequence[Shard]) -> list[str]:
        """Return the ids of the problems of `benchmark` that belong to `shards`, or all if `shards` is empty.

        Problems are assigned round-robin, in file order or in the seeded order of a sample. Appending rows to
        the file or raising `sample` therefore moves no problem to another shard.
        """
        ids = [problem.id for problem in self.problems[benchmark]]
        settings = self.job.benchmarks[benchmark]
        if not shards:
            return ids
        order = [(problem_id,) for problem_id in ids]  # `shuffle_with_seed` takes tuples.
        order = shuffle_with_seed(order, settings.sample_seed) if settings.sample else order
        shard_numbers = {shard.number for shard in shards}
        shard_count = shards[0].total
        # Each benchmark starts at a different shard. Otherwise the first shards would get every remainder.
        offset = stable_hash("shard", benchmark)
        selected_ids = {
            problem_id
            for index, (problem_id,) in enumerate(order, offset)
            if index % shard_count + 1 in shard_numbers
        }
        return [problem_id for problem_id in ids if problem_id in selected_ids]

    def build_plan(self, shards: Sequence[Shard] = ()) -> pl.DataFrame:
        """Return the job's rows of the `plan` table: one for each trajectory in `shards`."""
        ids_by_benchmark = {name: self.select_problem_ids(name, shards) for name in self.problems}
        frames = []
        for experiment in self.job.experiments:
            ids = pl.Series("problem", ids_by_benchmark[experiment.benchmark], pl.String).to_frame()
            trajectories = ids.join(pl.DataFrame({"seed": range(experiment.seeds)}), how="cross")
            label = dict(zip(EXPERIMENT_COLUMNS, map(pl.lit, experiment.label), strict=True))
            source_keys = pl.lit(None, pl.Int64)
            if source := experiment.source:
                keys = [compute_trajectory_key(*source, *row) for row in trajectories.iter_rows()]
                source_keys = pl.lit(pl.Series(keys, dtype=pl.Int64))
            frames.append(
                trajectories.with_columns(
                    job=pl.lit(self.job.name),
                    **label,
                    states=experiment.states,
                    answers=experiment.answer_count,
                    source_trajectory=source_keys,
                    fork_step=pl.lit(experiment.fork_step or None, pl.Int32),
                    population=experiment.population,
                )
            )
        return to_frame(to_arrow(pl.concat(frames), FILE_TABLES["plan"]))


def read_inputs(
    job: Job,
    problems_by_benchmark: Mapping[str, list[Problem]] | None = None,
    *,
    run_code: bool = True,
    download: bool = True,
    shard: Shard | None = None,
) -> JobInputs:
    """Load the prompts and problems of `job`. Benchmarks in `problems_by_benchmark` are not read from disk.

    If `run_code` is false, graders are not loaded or checked. If `download` is false, a built-in benchmark
    that is not available locally is omitted.
    """
    problems = dict(problems_by_benchmark or {})
    notes = {}
    names = dict.fromkeys(experiment.benchmark for experiment in job.experiments)
    resolved = {name: resolve_grader(job.benchmarks[name]) for name in names if name not in problems}
    job = job.model_copy(update={"benchmarks": job.benchmarks | resolved})
    has_code_grader = any(job.benchmarks[name].grader_name == "code" for name in names)
    if run_code and (has_code_grader or any(job.models[name].tools for name in job.get_generation_models())):
        check_sandbox()
    for name in names:
        benchmark = job.benchmarks[name]
        experiments = [experiment for experiment in job.experiments if experiment.benchmark == name]
        read_columns: set[str] = set()
        if run_code:
            check_benchmark_grader(job, name)
            for experiment in experiments:
                _check_extractor_use(job, experiment)
                read_columns.update(experiment.columns)
        if name not in problems and (download or is_available_locally(benchmark)):
            problems[name], notes[name] = load_problems_with_notes(name, benchmark)
        expose_columns(problems.get(name, ()), benchmark.expose_columns, read_columns)
        for column in {experiment.initial_answer for experiment in experiments if experiment.initial_answer}:
            _check_initial_answers(job, column, problems.get(name, ()))
    for experiment in job.experiments:
        if run_code and experiment.is_stored and experiment.benchmark in problems:
            check_stored_answers(job, experiment, problems[experiment.benchmark])
    check_trajectory_count(job, {name: len(problems[name]) for name in problems})
    return JobInputs(job, load_job_prompts(job), problems, shard, notes)


def load_job_prompts(job: Job) -> Prompts:
    overrides = {
        experiment.name: experiment.prompts
        for experiment in job.experiments
        if experiment.name and experiment.prompts
    }
    has_custom_judge = any(
        benchmark.judge and plugins.is_custom(benchmark.grader_name) for benchmark in job.benchmarks.values()
    )
    return load_prompts(job.prompts, overrides, has_custom_judge=has_custom_judge)


def check_benchmark_grader(job: Job, name: str) -> None:
    """Raise InputError if the grader of the benchmark `name` cannot be used."""
    try:
        check_grader(job.benchmarks[name].grader_name, job.benchmarks[name].judge)
    except InputError as error:
        raise InputError(f"{job.file or job.name}: benchmarks.{name}.grader: {error}") from error


def _check_extractor_use(job: Job, experiment: Experiment) -> None:
    """Raise InputError if `experiment` needs final answers during generation, before an extractor has run."""
    name = experiment.benchmark
    if experiment.stop:
        reject_extractor(job, name, 'stop = "agreement"')
    if experiment.fork and experiment.fork.where != "all":
        reject_extractor(job, name, f'where = "{experiment.fork.where}"')
    if (mix := job.mixes.get(experiment.model)) and mix.policy:
        reject_extractor(job, name, f"the policy of mixes.{experiment.model}")


def _check_initial_answers(job: Job, column: str, problems: Sequence[Problem]) -> None:
    """Raise InputError if one of `problems` has no text in `column`, which an `initial_answer` names."""
    for problem in problems:
        if not isinstance(text := problem.columns.get(column), str) or not text.strip():
            raise InputError(
                f"{job.file or job.name}: initial_answer: problem {problem.id!r} of {problem.benchmark} has "
                f"no text in the column {column!r}. Give every problem a complete reply there. Its other "
                f"columns are: {', '.join(problem.columns) or 'none'}."
            )


def reject_extractor(job: Job, name: str, reader: str) -> None:
    """Raise InputError if the benchmark `name` has an extractor, whose results `reader` could not see."""
    if job.benchmarks[name].extractor:
        raise InputError(
            f"{job.file or job.name}: benchmarks.{name}.extractor runs only after generation, so {reader} "
            "would use other final answers than the grades. Remove extractor, and ask for a format that the "
            "grader reads, or give a custom grader an extract method."
        )


def check_trajectory_count(job: Job, problem_counts: Mapping[str, int]) -> None:
    """Raise InputError if `job` exceeds `MAX_TRAJECTORIES`, given each benchmark's `problem_counts`."""
    trajectory_count = sum(
        experiment.seeds * problem_counts.get(experiment.benchmark, 0) for experiment in job.experiments
    )
    if trajectory_count > MAX_TRAJECTORIES:
        raise InputError(
            f"{job.file or job.name} asks for over {MAX_TRAJECTORIES:,} trajectories. Split it into "
            "several runs."
        )
