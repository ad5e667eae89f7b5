"""Merges the manifests, problems and plans of several runs, if their samples are comparable."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from tts_async.config.endpoint import Model
from tts_async.config.job import Job
from tts_async.config.shard import combine_shards
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.session.compatibility import (
    find_differences,
    format_differences,
    get_unkeyed_settings,
    get_used_experiments,
    get_used_prompts,
    get_used_sources,
    may_be_same_model,
    upgrade_digests,
)
from tts_async.session.job_change import JobChange, ProblemIndex, read_dependencies
from tts_async.session.manifest_update import select_planned_experiments
from tts_async.store import layout
from tts_async.store.manifest import Manifest, ModelObservations
from tts_async.store.run import Run, translate_corruption_errors
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.utils.text import format_count


class MergedMetadata(NamedTuple):
    manifest: Manifest
    problems: list[Problem]
    plan: pl.DataFrame
    notes: list[str]


class _Source(NamedTuple):
    """One of the runs to merge."""

    run: Run
    dependencies: pl.DataFrame  # The result of `read_dependencies(run)`.


def merge_metadata(runs: Sequence[Run]) -> MergedMetadata:
    """Return the combined metadata of `runs`. Raise InputError if their samples are not comparable.

    For settings that affect no stored sample, such as a URL, the first run's value is used.
    """
    sources = [_read_source(run) for run in runs]
    sampled_runs = [run for run, dependencies in sources if dependencies.height]
    directories_by_simulated = {run.manifest.simulated: run.directory for run in sampled_runs}
    if len(directories_by_simulated) > 1:
        raise InputError(
            f"{directories_by_simulated[True]} is simulated and {directories_by_simulated[False]} is not. "
            "Simulated and real runs cannot be merged."
        )
    plans = pl.concat(run.open_table("plan").read() for run in runs)
    plan = plans.group_by("job", *TRAJECTORY_COLUMNS, maintain_order=True).max()
    manifest = _merge_manifests(sources, plan)
    manifest.simulated = any(run.manifest.simulated for run in sampled_runs)
    problems, conflict_count = _merge_problems(sources)
    for source in sources:
        if differences := _find_merge_differences(source, manifest, problems):
            others = [str(other.directory) for other in sampled_runs if other is not source.run]
            raise InputError(
                f"The samples in {source.run.directory} are not comparable with those in "
                f"{', '.join(others[:3])}{' and the others' if len(others) > 3 else ''}. Changes from the "
                f"first to the second:{format_differences(differences)}\nNothing was changed. Omit one of "
                "the directories, or remove the conflicting part from it with `tts-async drop`."
            )
    notes = []
    if conflict_count:
        notes.append(
            f"The runs differ in the gold answers of {format_count(conflict_count, 'problem')}. "
            "The first run's gold answers are used."
        )
    return MergedMetadata(manifest, list(problems.values()), plan, notes)


def _read_source(run: Run) -> _Source:
    """Return `run` with its dependencies. Raise InputError if it is damaged or cannot be merged."""
    if run.manifest.imported_from:
        raise InputError(
            f"{run.directory} contains imported trajectories. Concatenate the source files, and import "
            "them as one."
        )
    if run.manifest.suspects:
        raise InputError(
            f"{run.directory} contains flagged responses. Run `tts-async report {run.directory}` to "
            "quarantine them."
        )
    for table in ("plan", "problems"):
        if (path := run.get_table_path(table)).exists():
            layout.verify_file(path)
    with translate_corruption_errors(run.directory):
        return _Source(run, read_dependencies(run))


def _find_merge_differences(source: _Source, manifest: Manifest, problems: ProblemIndex) -> list[str]:
    """Return a line for each conflict of the merged `manifest` or `problems` with `source`'s samples."""
    run, dependencies = source
    change = JobChange(
        run=run,
        dependencies=dependencies,
        old_problems=run.read_problems(),
        new_job=manifest.job,
        new_prompts=manifest.prompts,
        new_digests=manifest.sources,
        new_problems=problems,
    )
    differences = find_differences(change)
    for name in sorted(dependencies["drawn"].unique()):
        differences += _describe_sampling_differences(name, run.manifest.job, manifest.job)
        differences += _describe_weight_differences(name, run.manifest, manifest)
    return differences


def _describe_sampling_differences(model_name: str, old: Job, new: Job) -> list[str]:
    """Return a line for each of the `get_unkeyed_settings` of `model_name` that differs in `new`."""
    old_values, new_values = get_unkeyed_settings(old, model_name), get_unkeyed_settings(new, model_name)
    return [
        f"models.{model_name}.{key} was {old_values[key]}, is now {new_values[key]}"
        for key in old_values
        if old_values[key] != new_values[key] and None not in (old_values[key], new_values[key])
    ]


def _describe_weight_differences(model_name: str, old: Manifest, new: Manifest) -> list[str]:
    """Return a line if `old` and `new` observed different weights for `model_name`."""
    old_weights, new_weights = (
        list(manifest.observed.get(model_name, ModelObservations()).served.values())
        for manifest in (old, new)
    )
    if not (old_weights and new_weights and new.job.models[model_name].guard):
        return []
    if any(may_be_same_model(first, second) for first in old_weights for second in new_weights):
        return []
    return [f"models.{model_name} was served by {old_weights[0]}, is now served by {new_weights[0]}"]


def _merge_entries[K, V](
    sources: Sequence[_Source],
    get_entries: Callable[[Manifest], Mapping[K, V]],
    get_used_keys: Callable[[pl.DataFrame], Collection[K]] = lambda _: (),
) -> dict[K, V]:
    """Merge the mappings that `get_entries` selects from the manifests of `sources`.

    Each entry comes from the first run that uses it, or else from the first that has it. `get_used_keys`
    returns the keys that a run uses, given its dependencies.
    """
    entries: dict[K, V] = {}
    used_entries: dict[K, V] = {}
    for run, dependencies in sources:
        used_keys = get_used_keys(dependencies)
        for key, value in get_entries(run.manifest).items():
            entries.setdefault(key, value)
            if key in used_keys:
                used_entries.setdefault(key, value)
    return entries | used_entries


def _get_used_settings(dependencies: pl.DataFrame) -> set[str]:
    """Return the names of the models and mixes in `dependencies`."""
    return {*dependencies["drawn"].unique(), *dependencies["model"].unique()}


def _merge_manifests(sources: Sequence[_Source], plan: pl.DataFrame) -> Manifest:
    """Return the manifest of the run that merges `sources`, and whose plan is `plan`."""
    job = _merge_jobs(sources, plan)
    runs = [source.run for source in sources]
    shards_by_run = [run.manifest.shards for run in runs if run.get_table_path("plan").exists()]
    shards = [shard for run_shards in shards_by_run for shard in run_shards]
    is_sharded = all(shards_by_run) and len({shard.total for shard in shards}) == 1
    digests = _merge_entries(sources, lambda manifest: manifest.sources, get_used_sources)
    used_digests = [
        (name, run.manifest.sources[name])
        for run, dependencies in sources
        for name in get_used_sources(dependencies) & run.manifest.sources.keys()
    ]
    return Manifest(
        job=job,
        prompts=_merge_entries(sources, lambda manifest: manifest.prompts, get_used_prompts),
        sources=upgrade_digests(digests, used_digests, job),
        lengths=_merge_entries(sources, lambda manifest: manifest.lengths, get_used_experiments),
        observed=_merge_entries(sources, lambda manifest: manifest.observed, _get_used_settings),
        data_hashes=_merge_entries(sources, lambda manifest: manifest.data_hashes),
        shards=combine_shards(shards) if is_sharded else [],
        usd_before_shards=min(
            (run.manifest.usd_before_shards for run in runs if run.manifest.shards), default=0
        ),
    )


def _merge_jobs(sources: Sequence[_Source], plan: pl.DataFrame) -> Job:
    """Return the job of the first of `sources`, with the definitions of all and the experiments in `plan`."""
    jobs = [source.run.manifest.job for source in sources]
    sampled_models = {name for source in sources for name in source.dependencies["drawn"].unique()}
    mixes = _merge_entries(sources, lambda manifest: manifest.job.mixes, _get_used_settings)
    # If one name is both a model and a mix, the model is kept only if it has stored calls.
    mixes = {name: mix for name, mix in mixes.items() if name not in sampled_models}
    experiments = _merge_entries(
        sources, lambda manifest: {experiment.label: experiment for experiment in manifest.job.experiments}
    )
    return jobs[0].model_copy(
        update={
            "budget_usd": next((job.budget_usd for job in jobs if job.budget_usd is not None), None),
            "endpoints": _merge_entries(sources, lambda manifest: manifest.job.endpoints),
            "models": {name: model for name, model in _merge_models(sources).items() if name not in mixes},
            "mixes": mixes,
            "benchmarks": _merge_entries(sources, lambda manifest: manifest.job.benchmarks),
            "experiments": select_planned_experiments(experiments.values(), plan),
        }
    )


def _merge_models(sources: Sequence[_Source]) -> dict[str, Model]:
    """Return the models of `sources`, each with the highest `max_tokens` of any run that uses it.

    Samples can be compatible with a higher limit, but never with a lower one.
    """
    models = _merge_entries(sources, lambda manifest: manifest.job.models, _get_used_settings)
    for run, dependencies in sources:
        for name in run.manifest.job.models.keys() & _get_used_settings(dependencies):
            max_tokens = run.manifest.job.models[name].max_tokens or 0
            if max_tokens > (models[name].max_tokens or 0):
                models[name] = models[name].model_copy(update={"max_tokens": max_tokens})
    return models


def _merge_problems(sources: Sequence[_Source]) -> tuple[dict[tuple[str, str], Problem], int]:
    """Return the problems of `sources` by benchmark and id, and how many have conflicting gold answers.

    If a question differs between runs, it comes from the first run that has samples of it.
    """
    problems: dict[tuple[str, str], Problem] = {}
    sampled_keys: set[tuple[str, str]] = set()
    conflicting_keys = set()
    for run, dependencies in sources:
        newly_sampled_keys = set(dependencies.select("benchmark", "problem").unique().rows()) - sampled_keys
        sampled_keys |= newly_sampled_keys
        for key, problem in run.read_problems().items():
            first = problems.setdefault(key, problem)
            if (first.question, first.history) != (problem.question, problem.history):
                problems[key] = problem if key in newly_sampled_keys else first
            elif (first.gold, first.accepted) != (problem.gold, problem.accepted):
                conflicting_keys.add(key)
    return problems, len(conflicting_keys)
