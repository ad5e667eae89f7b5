"""The `solve` command: answer questions as a separate run, with the usual budget and resume behaviour."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl
from pydantic import ValidationError

from tts_async import plugins
from tts_async.commands.questions import BENCHMARK_NAME, BENCHMARK_SETTINGS, Questions
from tts_async.config.analysis import AnalysisSettings
from tts_async.config.job import Experiment, Job, Mix
from tts_async.config.loader import JobLike, find_model_errors, load_job
from tts_async.config.sweeps import InvalidKeyError, Sweep
from tts_async.config.validation import describe_validation_error
from tts_async.errors import InputError
from tts_async.pipeline.runner import RunOptions, RunResult, get_default_run_directory, run_job
from tts_async.pipeline.solution import (
    SUMMED_COLUMNS,
    CallTotals,
    IncompleteReason,
    Solution,
    Vote,
    build_solution,
)
from tts_async.session.compatibility import compute_code_digests
from tts_async.session.inputs import JobInputs, load_job_prompts, read_inputs
from tts_async.store.manifest import is_run_directory
from tts_async.store.run import Run
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.utils.hashing import stable_hash

DEFAULT_BUDGET_USD = 1.0
# The default mix's concentration at the first and last attempt. At 1, only the primary model is drawn.
DEFAULT_ANNEAL = (0.75, 1.0)
# The fields of `Experiment` that affect the replies.
_IDENTITY_FIELDS = {"benchmark", "method", "model", "seeds", "states", "population", "parents", "options"}


@dataclass(frozen=True)
class SolveConfig:
    """The options of `solve`. A field that is None takes its default from the job or the method."""

    method: str = "rsa"
    model: str | None = None
    states: int | None = None
    population: int | None = None
    parents: int | None = None
    budget_usd: float | None = None


def load_models(job_source: JobLike) -> Job:
    """Load the job file or mapping `job_source`, which does not need to have experiments.

    A job without experiments gets placeholder experiments for its first mix, or else for its chat models,
    which marks those as its generating models.
    """
    job = load_job(job_source, require_experiments=False)
    if job.experiments:
        return job
    evaluation_models = {job.analysis.summarizer, job.analysis.embedder}
    for benchmark in job.benchmarks.values():
        evaluation_models.update((benchmark.extractor, benchmark.judge, benchmark.audit_judge))
    candidates = {name: model for name, model in job.models.items() if name not in evaluation_models}
    settings = [name for name, model in candidates.items() if model.max_tokens] or [*candidates]
    if mix := next(iter(job.mixes), None):
        # Include the members, because --endpoint removes the mix if the servers list only one model.
        settings = [mix, *job.get_members(mix)]
    if not settings:
        raise InputError(f"{job.file or job.name}: There is no model to answer with. Add one under [models].")
    placeholders = tuple(
        Experiment(benchmark=BENCHMARK_NAME, method="direct", model=name, seeds=1, states=1)
        for name in settings
    )
    benchmarks = job.benchmarks | {BENCHMARK_NAME: BENCHMARK_SETTINGS}
    return job.model_copy(update={"experiments": placeholders, "benchmarks": benchmarks})


def build_solve_inputs(job: Job, questions: Questions, config: SolveConfig) -> JobInputs:
    """Return the inputs of a job with one experiment, which answers `questions` with the models of `job`."""
    budget_usd = config.budget_usd
    if budget_usd is not None and not 0 <= budget_usd < float("inf"):
        raise InputError("--budget: Give a finite amount in USD, 0 or more.")
    job = _replace_experiments(job, config)
    experiment = job.experiments[0]
    members = [job.models[name] for name in job.get_generation_models()]
    if budget_usd is None and any(model.usd_per_million for model in members):
        budget_usd = DEFAULT_BUDGET_USD if job.budget_usd is None else min(job.budget_usd, DEFAULT_BUDGET_USD)
    # The directory's name hashes everything that affects the replies, so an edited job starts a new run
    # instead of being rejected as incompatible.
    identity = (
        questions.identity,
        experiment.model_dump(include=_IDENTITY_FIELDS),
        [model.get_identity() for model in members],
        job.mixes[experiment.model].model_dump() if experiment.model in job.mixes else None,
        load_job_prompts(job).texts,
    )
    source_name = job.file or job.name
    job = job.model_copy(update={"name": _choose_name(job, identity), "file": None, "budget_usd": budget_usd})
    for key_path, message in find_model_errors(job):
        raise InputError(f"{source_name}: {'.'.join(map(str, key_path))}: {message}")
    distinct_problems = {problem.id: problem for problem in questions.problems}
    return read_inputs(job, {BENCHMARK_NAME: list(distinct_problems.values())})


def _replace_experiments(job: Job, config: SolveConfig) -> Job:
    """Return `job` with only the experiment that `config` describes, on the benchmark of the questions.

    Without `config.model`, the experiment uses an annealed mix of the models of the job's first used mix, or
    else of its generating models.
    """
    mixes, setting = dict(job.mixes), config.model
    if setting is None:
        used_mixes = [experiment.model for experiment in job.experiments if experiment.model in mixes]
        models = mixes[used_mixes[0]].models if used_mixes else tuple(job.get_generation_models())
        setting = "annealed"
        mixes[setting] = Mix(models=models, anneal=DEFAULT_ANNEAL)
    benchmarks = {BENCHMARK_NAME: BENCHMARK_SETTINGS}
    job = job.model_copy(update={"mixes": mixes, "benchmarks": benchmarks, "analysis": AnalysisSettings()})
    method_settings = {name: getattr(config, name) for name in ("method", "states", "population", "parents")}
    try:
        sweep = Sweep.model_validate({"benchmarks": BENCHMARK_NAME, "models": setting, **method_settings})
        return job.model_copy(update={"experiments": tuple(sweep.expand_experiments(job, seeds=1))})
    except ValidationError as error:
        key_path, message = describe_validation_error(error, Sweep)
        raise InputError(f"--{key_path[0]}: {message}") from None
    except InvalidKeyError as error:
        key, message = error.args
        raise InputError(f"--{key.replace('models', 'model')}: {message}") from None


def _choose_name(job: Job, identity: tuple[object, ...]) -> str:
    """Return a job name that hashes `identity` and the custom code of `job`.

    Earlier releases hashed code differently, into legacy digests. If a run of the same code is stored under
    such a name, return that name instead, so that the run is resumed.
    """

    def format_name(hashes: dict[str, str]) -> str:
        return f"solve-{stable_hash(*identity, hashes):016x}"[:14]

    digests = compute_code_digests(job)
    code_hashes, legacy_digests = {}, {}  # Both by the reference to the code.
    for reference, digest in digests.items():
        code_hashes[reference], legacy_digests[reference] = plugins.split_digest(digest)
    for release_digests in zip(*legacy_digests.values(), strict=True):  # One tuple per earlier release.
        name = format_name(dict(zip(digests, release_digests, strict=True)))
        if is_run_directory(directory := get_default_run_directory(job.model_copy(update={"name": name}))):
            stored = Run(directory).manifest.sources
            if all(plugins.digest_matches(stored.get(key, new), new) for key, new in digests.items()):
                return name
    return format_name(code_hashes)


async def run_solve_job(
    inputs: JobInputs, questions: Questions, run_directory: Path | None, options: RunOptions
) -> RunResult:
    """Generate and grade the answers to `questions`. `inputs` is the result of `build_solve_inputs`."""
    if options.display and questions.notes:
        options.display.show_message("\n".join(questions.notes))
    run_directory = run_directory or get_default_run_directory(inputs.job)
    return await run_job(inputs, run_directory, "grade", replace(options, budget_setting="--budget"))


def read_solutions(result: RunResult, job: Job, questions: Questions) -> list[Solution]:
    """Return a solution for each of `questions`, in order. An unfinished one has a reason in `incomplete`."""
    run = result.run
    population = job.experiments[0].population
    plan = run.read_plan(job.name)
    grades = run.open_table("grades").read()
    answers = run.read_planned_rows("answers", plan, ["finish_reason"]).join(grades, "key", "left")
    # The answers that the method's `output` did not select.
    unselected_keys = set(run.open_table("outputs").read().filter(~pl.col("output"))["key"])
    votes: defaultdict[int, list[Vote]] = defaultdict(list)  # By trajectory index in `plan`, like `totals`.
    for index, *vote in answers.select("index", *Vote._fields).iter_rows():
        votes[index].append(Vote(*vote))
    failed_ids = set(run.failures().join(plan, on=TRAJECTORY_COLUMNS, how="semi")["problem"])
    stop_reason: IncompleteReason = "budget" if result.budget_exhausted else "stopped"
    totals = _sum_calls(run, job, plan)

    problems = {problem.id: problem for problem in questions.problems}
    solutions: dict[str, Solution] = {}
    ids_by_selected_key: dict[int, str] = {}
    for index, (problem_id, planned_count) in enumerate(plan.select("problem", "answers").iter_rows()):
        solutions[problem_id], best = build_solution(
            problems[problem_id],
            votes[index],
            totals[index],
            lambda state: {vote.slot for vote in state if vote.key not in unselected_keys},
            population=population,
            planned_count=planned_count,
            interruption=None if problem_id in failed_ids else stop_reason,
            simulated=run.manifest.simulated,
        )
        if best:
            ids_by_selected_key[best.key] = problem_id
    # Read the text of only the selected answers, and add it to their solutions.
    correct_by_key = dict(answers.select("key", "correct").rows())
    for key, text in run.open_table("answers").fetch_rows(ids_by_selected_key, ["key", "text"]).iter_rows():
        problem_id = ids_by_selected_key[key]
        solutions[problem_id] = replace(solutions[problem_id], text=text, correct=correct_by_key[key])
    return [solutions[problem.id] for problem in questions.problems]


def _sum_calls(run: Run, job: Job, plan: pl.DataFrame) -> list[CallTotals]:
    """Return the totals of the calls of each trajectory in `plan`."""
    is_priced = all(job.models[name].usd_per_million for name in job.get_generation_models())
    totals = [CallTotals(is_priced=is_priced) for _ in range(plan.height)]
    for row in run.read_planned_rows("calls", plan, SUMMED_COLUMNS).iter_rows(named=True):
        totals[row["index"]].add_call(row)
    return totals
