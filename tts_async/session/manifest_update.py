"""Applies a job to a run directory, which may already contain other jobs."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import orjson
import polars as pl

from tts_async.config.job import Experiment, Job
from tts_async.config.loader import find_model_errors
from tts_async.config.shard import Shard, combine_shards, describe_shards
from tts_async.datasets.option_order import restore_stored_order
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.models.client.usage_totals import read_usage_totals
from tts_async.session.compatibility import (
    check_compatibility,
    compute_code_digests,
    get_fixed_lengths,
    get_unkeyed_settings,
)
from tts_async.session.inputs import JobInputs
from tts_async.session.job_change import JobChange, read_dependencies
from tts_async.store.manifest import Manifest, ModelObservations, is_run_directory
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS, FILE_TABLES
from tts_async.store.writer import RunWriter


def update_manifest(writer: RunWriter, inputs: JobInputs, *, generating: bool) -> tuple[Job, bool]:
    """Merge `inputs` into the manifest, problems and plan of the run of `writer`.

    Return the merged job, with the credentials of `inputs.job`, and whether anything changed. If `generating`
    is false, only settings and gold answers are updated, and no new work is planned.
    """
    if not is_run_directory(writer.directory):
        reject_conflicting_files(writer.directory)
        Manifest(job=inputs.job).save(writer.directory)
    run = Run(writer.directory)
    change = _read_change(run, inputs, generating=generating)
    check_compatibility(change)

    problems = {**change.old_problems, **change.new_problems}
    plan = old_plan = run.open_table("plan").read()
    shards = run.manifest.shards
    if generating:
        shards = _add_shard(run, inputs)
        keys = pl.DataFrame(list(problems), {"benchmark": pl.String, "problem": pl.String}, orient="row")
        other_jobs_plan = old_plan.filter(pl.col("job") != inputs.job.name).join(
            keys, on=keys.columns, how="semi"
        )
        plan = pl.concat([other_jobs_plan, inputs.build_plan(shards)])
    merged_job = _merge_jobs(change.old_job, _pin_sampling_settings(inputs.job, run, writer.notes), plan)
    _check_merged_models(inputs.job, merged_job, writer.directory)

    manifest = _build_manifest(change, inputs, merged_job, shards)
    manifest.save(writer.directory)
    if problems_changed := problems != change.old_problems:
        writer.replace_problems(problems.values())
    is_same_plan = plan.sort(pl.all()).equals(old_plan.sort(pl.all()))
    if plan_changed := not (is_same_plan and run.get_table_path("plan").exists()):
        writer.replace_table("plan", plan)
    job_changed = manifest.job.model_dump_json() != change.old_job.model_dump_json()
    return merged_job, problems_changed or plan_changed or job_changed


def _read_change(run: Run, inputs: JobInputs, *, generating: bool) -> JobChange:
    """Return the change that `inputs` makes to `run`. Custom code matters only when `generating`.

    Multiple-choice problems in `inputs` get the order of options that `run` has stored.
    """
    job = inputs.job
    old_problems, new_problems = run.read_problems(), inputs.index_problems()
    for key in old_problems.keys() & new_problems.keys():
        if new_problems[key].choices:
            restore_stored_order(new_problems[key], old_problems[key])
    # A named experiment's prompts are stored as "NAME/ROLE". This job replaces all of its own.
    replaced_prefixes = tuple(f"{experiment.name}/" for experiment in job.experiments if experiment.name)
    prompts = {
        name: text for name, text in run.manifest.prompts.items() if not name.startswith(replaced_prefixes)
    }
    return JobChange(
        run=run,
        dependencies=read_dependencies(run),
        old_problems=old_problems,
        new_job=job,
        new_prompts={**prompts, **inputs.prompts.texts},
        new_digests=compute_code_digests(job) if generating else {},
        new_problems=new_problems,
    )


def _check_merged_models(job: Job, merged_job: Job, directory: Path) -> None:
    """Raise InputError if the experiments of `job` are invalid with the budget of `merged_job`."""
    for key_path, message in find_model_errors(
        merged_job.model_copy(update={"experiments": job.experiments})
    ):
        if job.budget_usd != merged_job.budget_usd:
            message += f" {directory} keeps the budget of an earlier job."
        raise InputError(f"{job.file or job.name}: {'.'.join(map(str, key_path))}: {message}")


def _build_manifest(change: JobChange, inputs: JobInputs, merged_job: Job, shards: list[Shard]) -> Manifest:
    """Return the manifest after `change`, which applies `inputs` and gives `merged_job` and `shards`."""
    run, job, old = change.run, change.new_job, change.run.manifest
    uses_simulator = any(
        job.endpoints[job.models[name].endpoint].serve == "simulator" for name in job.get_used_models()
    )
    becomes_shard = shards and not old.shards
    data_hashes = {name: _hash_problems(problems) for name, problems in inputs.problems.items()}
    return Manifest(
        job=merged_job.redact_secrets(),
        prompts=dict(change.new_prompts),
        sources={**old.sources, **change.new_digests},
        lengths=old.lengths | get_fixed_lengths(job),
        data_hashes=old.data_hashes | data_hashes,
        shards=shards,
        usd_before_shards=read_usage_totals(run).sum_usage().usd if becomes_shard else old.usd_before_shards,
        observed={
            name: _reset_stale_overrun(observations, name, old.job, merged_job)
            for name, observations in old.observed.items()
        },
        suspects=old.suspects,
        simulated=uses_simulator or (old.simulated and bool(run.open_table("calls").count_rows())),
    )


def reject_conflicting_files(directory: Path) -> None:
    """Raise InputError if a new run in `directory` would overwrite or delete existing files."""
    run_file_names = (
        *(f"{table}.parquet" for table in FILE_TABLES),
        "analysis",
        "stages",
        "tables",
        "figures",
        "report.html",
        "status.json",
        "log.jsonl",
    )
    if conflicts := [name for name in run_file_names if (directory / name).exists()]:
        raise InputError(
            f"{directory} is not a run directory, and a run would overwrite its {', '.join(conflicts)}. "
            "Choose a new directory with --out."
        )


def _add_shard(run: Run, inputs: JobInputs) -> list[Shard]:
    """Return the shards of `run` with `inputs.shard` added. An empty list means all problems.

    Raise InputError if the shard totals differ, or if a problem with samples would move to another shard.
    """
    stored_shards, shard = run.manifest.shards, inputs.shard
    if shard is None:
        has_budget = inputs.job.budget_usd is not None or run.manifest.job.budget_usd is not None
        if stored_shards and has_budget:
            raise InputError(
                f"{run.directory} contains only {describe_shards(stored_shards)}, and the other shards hold "
                "the rest of the budget. Merge them first, or run each lost one with --shard and this --out."
            )
        return []
    hint = "To split the problems differently, merge the shards and give each new shard a copy of the result."
    if stored_shards and stored_shards[0].total != shard.total:
        raise InputError(
            f"{run.directory} contains {describe_shards(stored_shards)}, so it cannot take shard {shard}. "
            f"{hint}"
        )
    shards = combine_shards([*stored_shards, shard])
    if stored_shards and shards and (moved_problems := _find_moved_problems(run, inputs, shards)):
        benchmark, problem_id = min(moved_problems)
        raise InputError(
            f"The order of the problems of {benchmark} has changed, so {problem_id!r}, which has samples "
            f"in {run.directory}, would go to another shard. Add problems only at the end.\n{hint}"
        )
    return shards


def _find_moved_problems(run: Run, inputs: JobInputs, shards: list[Shard]) -> set[tuple[str, str]]:
    """Return the keys of the problems of `inputs` that have samples in `run` but are not in `shards`."""
    started = set(read_dependencies(run).select("benchmark", "problem").rows())
    planned = set(run.read_plan(inputs.job.name).select("benchmark", "problem").rows())
    assigned = {
        (benchmark, problem_id)
        for benchmark in inputs.problems
        for problem_id in inputs.select_problem_ids(benchmark, shards)
    }
    return (started & planned & inputs.index_problems().keys()) - assigned


def select_planned_experiments(
    experiments: Iterable[Experiment], plan: pl.DataFrame
) -> tuple[Experiment, ...]:
    """Return the `experiments` that are in `plan`, each with its largest planned size."""
    sizes = plan.group_by(EXPERIMENT_COLUMNS).agg(
        pl.col("states", "population").max(), seeds=pl.col("seed").max() + 1
    )
    sizes_by_label = sizes.rows_by_key(EXPERIMENT_COLUMNS, named=True, unique=True)
    return tuple(
        experiment.model_copy(update=sizes_by_label[experiment.label])
        for experiment in experiments
        if experiment.label in sizes_by_label
    )


def _reset_stale_overrun(
    observations: ModelObservations, name: str, old_job: Job, new_job: Job
) -> ModelObservations:
    """Return `observations`, without its overrun if the price or `max_tokens` of the model `name` changed."""
    old, new = old_job.models.get(name), new_job.models.get(name)
    if old and new and (old.usd_per_million, old.max_tokens) == (new.usd_per_million, new.max_tokens):
        return observations
    return observations.model_copy(update={"overrun": 1.0})


def _pin_sampling_settings(job: Job, run: Run, notes: list[str]) -> Job:
    """Return `job` with the stored `get_unkeyed_settings` of the models that have answered in `run`.

    A message is appended to `notes` for each value that `job` sets explicitly and that is overridden.
    """
    stored_job = run.manifest.job
    models = {}

    @cache
    def has_answered(name: str) -> bool:
        return not run.calls().filter(drawn=name).select("key").head(1).collect().is_empty()

    for name, model in job.models.items():
        settings = get_unkeyed_settings(job, name)
        for key, stored_name in _find_pinning_models(job, name, stored_job):
            value = get_unkeyed_settings(stored_job, stored_name)[key]
            if value not in (None, settings[key]) and has_answered(stored_name):
                settings[key] = value
                if key in model.model_fields_set:
                    fix = "start a new run with --out" if key == "precision" else "give the model a new name"
                    notes.append(
                        f"models.{name}.{key} stays {str(value).lower()}, as in the stored samples. "
                        f"To change it, {fix}."
                    )
        models[name] = model.model_copy(update=settings)
    return job.model_copy(update={"models": models})


def _find_pinning_models(job: Job, name: str, stored_job: Job) -> Iterator[tuple[str, str]]:
    """Yield `(setting, stored_name)` for each unkeyed setting of the model `name`.

    `stored_name` is a model in `stored_job` whose value of that setting must be kept if it has answered.
    """
    model = job.models[name]
    for key, value in get_unkeyed_settings(job, name).items():
        if value is None:
            continue
        for stored_name, stored in stored_job.models.items():
            # Entries with equal `endpoint` and `name` share one loaded model, and so one precision.
            shares_weights = (stored.endpoint, stored.name) == (model.endpoint, model.name)
            if stored_name == name or (key == "precision" and shares_weights):
                yield key, stored_name


def _merge_jobs(old: Job, new: Job, plan: pl.DataFrame) -> Job:
    """Return `new`, plus the definitions of `old` that it does not replace."""
    experiments = {experiment.label: experiment for experiment in (*old.experiments, *new.experiments)}
    embedder = new.analysis.local_embedder or old.analysis.local_embedder
    old_models = {name: model for name, model in old.models.items() if name not in new.mixes}
    old_mixes = {name: mix for name, mix in old.mixes.items() if name not in new.models}
    return new.model_copy(
        update={
            "analysis": new.analysis.model_copy(update={"local_embedder": embedder}),
            "budget_usd": old.budget_usd if new.budget_usd is None else new.budget_usd,
            "endpoints": old.endpoints | new.endpoints,
            "models": old_models | new.models,
            "mixes": old_mixes | new.mixes,
            "benchmarks": old.benchmarks | new.benchmarks,
            "experiments": select_planned_experiments(experiments.values(), plan),
        }
    )


def _hash_problems(problems: Iterable[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(orjson.dumps(problem.to_row()))
    return digest.hexdigest()
