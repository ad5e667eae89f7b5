"""Deriving the experiments and mixes of an imported run from its rows."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import polars as pl

from tts_async.config.job import Experiment, Job, Mix
from tts_async.datasets.columns import format_quoted_list
from tts_async.errors import InputError
from tts_async.methods.method import Method
from tts_async.methods.registry import BUILTIN_METHODS
from tts_async.store.manifest import Manifest

# The columns that identify an imported experiment. Its variant is derived from the data.
EXPERIMENT_COLUMNS = ("benchmark", "method", "model")
UNKNOWN_MODEL = "unknown"

# The number of answers that each model wrote, by the values of EXPERIMENT_COLUMNS.
type ModelCounts = Mapping[tuple[str, str, str], Counter[str]]


def infer_experiments(trajectories: pl.DataFrame, positions: pl.DataFrame) -> list[Experiment]:
    """Return the experiments in order of their index, each with the largest sizes in its data."""
    groups = trajectories.group_by("experiment", *EXPERIMENT_COLUMNS, "problem").agg(seeds=pl.len())
    seed_counts = groups.group_by("experiment", *EXPERIMENT_COLUMNS).agg(pl.col("seeds").max())
    step, is_linked = pl.col("step"), pl.col("given_id").is_not_null().any()
    # A population has the same size in all states, except that its last one may be incomplete.
    state_size = pl.when(step < step.max().over("trajectory")).then(pl.len().over("trajectory", "step"))
    positions = positions.with_columns(state_size=state_size).with_columns(
        has_uneven_states=pl.col("state_size").min().over("trajectory") <= pl.col("slot")
    )
    is_branching = (step.max() > 1) & (pl.col("slot").max() > 0)
    is_uneven = pl.col("has_uneven_states").any() & (pl.col("parents").list.len().max() == 1)
    sizes = positions.group_by("experiment").agg(
        is_tree=(is_branching & (is_linked | is_uneven)) | pl.col("has_missing_parent").any(),
        states=step.max(),
        population=pl.col("slot").max() + 1,
        parents=pl.when(pl.col("slot").max() > 0).then(pl.col("parents").list.len().max().replace(0, None)),
    )
    independent_methods = [name for name, method in BUILTIN_METHODS.items() if method.independent]
    methods_with_output = [
        name for name, method in BUILTIN_METHODS.items() if method.output is not Method.output
    ]
    experiments = (
        seed_counts.join(sizes, on="experiment")
        .sort("experiment")
        .drop("experiment")
        .with_columns(
            independent=pl.col("method").is_in(independent_methods)
            & (pl.col("states") == 1)
            & ~pl.col("is_tree"),
            own_output=pl.col("method").is_in(methods_with_output) & ~pl.col("is_tree"),
        )
    )
    return [Experiment(**fields) for fields in experiments.iter_rows(named=True)]


def name_setting(experiment: tuple[str, str, str], model_counts: ModelCounts) -> str:
    """Return the model setting of `experiment`. An unknown one is named after the models that answered."""
    benchmark, method, setting = experiment
    name = "+".join(sorted(model_counts.get(experiment, ())))
    is_name_free = name and (benchmark, method, name) not in model_counts
    return name if setting == UNKNOWN_MODEL and is_name_free else setting


def infer_mixes(model_counts: ModelCounts) -> dict[str, Mix]:
    """Return the model settings in which several models answered.

    The primary is the member with the most answers, among those that also ran alone if there are any.
    """
    counts_by_setting: dict[str, Counter[str]] = defaultdict(Counter)
    for experiment, counts in model_counts.items():
        counts_by_setting[name_setting(experiment, model_counts)] += counts
    return {
        setting: Mix(
            models=tuple(
                sorted(counts, key=lambda model: (model not in counts_by_setting, -counts[model], model))
            )
        )
        for setting, counts in counts_by_setting.items()
        if len(counts) > 1
    }


def set_primary(job: Job, primary: str) -> Job:
    """Return `job` with `primary` first in each mix that has it. Raises InputError if none does."""
    members = sorted({model for mix in job.mixes.values() for model in mix.models})
    if primary not in members:
        fix = (
            f"Choose from {format_quoted_list(members)}"
            if members
            else "The files contain no mix, so remove it"
        )
        raise InputError(f"--primary is {primary!r}, which is not a model of any mix. {fix}.")
    mixes = {
        name: Mix(models=tuple(sorted(mix.models, key=lambda model: model != primary)))
        for name, mix in job.mixes.items()
    }
    return job.model_copy(update={"mixes": mixes})


def describe_import(manifest: Manifest) -> list[str]:
    """Return sentences on what the import of `manifest` left out or assumed, and on each mix's primary."""
    sentences, job = list(manifest.import_notes), manifest.job
    settings = {experiment.model for experiment in job.experiments}
    for name, mix in job.mixes.items() if manifest.imported_from else ():
        advice = (
            "To name another, import again with --primary MODEL."
            if settings.intersection(mix.models)
            else "None of them also ran alone, so the mix is not compared with a single model."
        )
        sentences.append(
            f"{name} is a mix of {len(mix.models)} models. Its primary is {mix.models[0]}. {advice}"
        )
    return sentences
