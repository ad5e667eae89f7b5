"""Building a validated Job from a mapping or a file. Every error names the file, the key and the fix."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tts_async.config.forks import list_missing_controls, resolve_fork
from tts_async.config.job import Experiment, Job, get_base_setting
from tts_async.config.overrides import apply_overrides
from tts_async.config.source import DEFAULT_JOB_NAME, JobSource, KeyPath, read_source, read_toml
from tts_async.config.sweeps import MAX_SEEDS, InvalidKeyError, SeedCount, Sweep
from tts_async.config.validation import describe_validation_error, suggest_name
from tts_async.errors import InputError
from tts_async.methods.mixing import resolve_policy

MAX_EXPERIMENTS = 10_000


class _JobFile(Job):
    """The top-level keys of a job file. `seeds` is the default for its experiments."""

    seeds: SeedCount = 3


# A job as the Python API accepts it: the path of a job file, or a mapping with the same keys.
type JobLike = str | Path | Mapping[str, Any]


def load_job(
    job: JobLike,
    stored_job: Job | None = None,
    *,
    require_experiments: bool = True,
    overrides: Sequence[str] = (),
) -> Job:
    """Return the validated job for `job`, which is a TOML file or a mapping. See `build_job`.

    `overrides` are the `KEY=VALUE` arguments of `--set`, which apply to a file.
    """
    if isinstance(job, Mapping):
        return build_job(job, stored_job, require_experiments=require_experiments)
    file = Path(job)
    mapping = apply_overrides(read_toml(file), overrides) if overrides else read_toml(file)
    try:
        built_job = build_job(mapping, stored_job, file=file, require_experiments=require_experiments)
    except InputError as error:
        if not overrides:
            raise
        keys = ", ".join(assignment.partition("=")[0] for assignment in overrides)
        raise InputError(f"{error}\nThe job includes --set for: {keys}.") from None
    return built_job.model_copy(update={"overrides": tuple(overrides)})


def build_job(
    mapping: Mapping[str, Any],
    stored_job: Job | None = None,
    *,
    file: Path | None = None,
    require_experiments: bool = True,
) -> Job:
    """Validate `mapping`, which has the keys of a job file, and expand its sweeps. Raises InputError.

    `file` is the file that `mapping` was read from. Relative paths start from its directory, or without it
    from the working directory. With `stored_job`, the experiments are taken from that job instead, so that no
    custom code is executed. `mapping` is not modified.
    """
    source = read_source(mapping, file)
    if "file" in source.settings:
        message = 'This key is not known. To read another file: include = ["file.toml"].'
        raise source.create_error(("file",), message)
    if "overrides" in source.settings:
        raise source.create_error(("overrides",), "This key is not known. Pass --set KEY=VALUE instead.")
    try:
        job_file = _JobFile.model_validate(
            {"name": file.stem if file else DEFAULT_JOB_NAME, **source.settings}
        )
    except ValidationError as error:
        raise source.create_error(*describe_validation_error(error, _JobFile)) from None
    job = Job(**{name: getattr(job_file, name) for name in Job.model_fields})
    for key_path, message in _find_reference_errors(job, check_policies=stored_job is None):
        raise source.create_error(key_path, message)
    if require_experiments and not source.experiments:
        raise source.create_error(("experiments",), "There is nothing to run. Add an [[experiments]] table.")
    experiments = _expand_experiments(source, job, job_file.seeds, stored_job)
    job = job.model_copy(update={"file": str(file.resolve()) if file else None, "experiments": experiments})
    for key_path, message in find_model_errors(job):
        raise source.create_error(key_path, message)
    return job


def find_model_errors(job: Job) -> Iterator[tuple[KeyPath, str]]:
    """Yield a key path and a message for each missing or conflicting setting of a model that `job` uses."""
    first_names: dict[tuple[str, str], str] = {}  # By endpoint and served model name.
    members = (name for experiment in job.experiments for name in job.get_members(experiment.model))
    text_models = {*members, *job.get_evaluation_models()}
    for name in job.get_used_models():
        model, key_path = job.models[name], ("models", get_base_setting(name))
        first_name = first_names.setdefault((model.endpoint, model.name), name)
        if (precision := job.get_precision(first_name)) != job.get_precision(name):
            yield (
                (*key_path, "precision"),
                f"An endpoint loads {model.name} once, and models.{get_base_setting(first_name)} runs it in "
                f'{precision}. Set precision = "{precision}", or give this model another endpoint.',
            )
        if model.reward_route and name in text_models:
            yield (
                (*key_path, "reward_route"),
                "A reward model writes no text. Use it only in turn.score_reply.",
            )
        is_only_embedder = name == job.analysis.embedder and name not in job.get_generation_models()
        if model.max_tokens is None and not is_only_embedder:
            yield (
                (*key_path, "max_tokens"),
                "This key is required. Set it to the maximum length of a response.",
            )
        if job.budget_usd is not None and model.usd_per_million is None:
            yield (
                (*key_path, "usd_per_million"),
                "A budget needs every model's price. Add usd_per_million = { input = 0.1, output = 0.5 } "
                "with the real prices, or zeros for a free model.",
            )


def _expand_experiments(
    source: JobSource, job: Job, default_seeds: int, stored_job: Job | None
) -> tuple[Experiment, ...]:
    """Return the experiments of `source`, and add the models and mixes that its sweeps derive to `job`.

    With `stored_job`, return those of its experiments whose benchmark and models `job` still defines.
    """
    experiments: dict[tuple[str, ...], Experiment] = {}
    prompt_directories: dict[str | None, str | None] = {}  # By experiment name.
    experiment_count = 0

    # Forks come last, so that a source may be defined after them.
    for file, index, table in sorted(source.experiments, key=lambda item: item.is_fork):
        try:
            sweep = Sweep.model_validate(table)
            experiment_count += sweep.count_experiments()
            if experiment_count > MAX_EXPERIMENTS:
                raise InvalidKeyError(
                    "method", f"The lists multiply to over {MAX_EXPERIMENTS:,} experiments. Shorten them."
                )
            if prompt_directories.setdefault(sweep.name, sweep.prompts) != sweep.prompts:
                raise InvalidKeyError(
                    "name", "An earlier table has the same name but different prompts. Rename one of the two."
                )
            sources = list(experiments.values()) if sweep.fork else []
            if stored_job:
                sweep.expand_model_settings(job)
                continue
            # A fork has all seeds of its source by default.
            for experiment in sweep.expand_experiments(job, MAX_SEEDS if sweep.fork else default_seeds):
                _add_experiment(experiments, resolve_fork(experiment, sources, job), job)
        except ValidationError as error:
            key_path, message = describe_validation_error(error, Sweep)
            raise source.create_error(("experiments", index, *key_path[:1]), message, file) from None
        except InvalidKeyError as error:
            key, message = error.args
            raise source.create_error(("experiments", index, key), message, file) from None
    if stored_job:
        setting_names = {*job.models, *job.mixes}
        return tuple(
            experiment
            for experiment in stored_job.experiments
            if experiment.benchmark in job.benchmarks
            and setting_names >= {experiment.model, *experiment.uses}
        )
    try:
        for control in list_missing_controls(list(experiments.values())):
            _add_experiment(experiments, control, job)
    except InvalidKeyError as error:
        raise source.create_error(("experiments",), f"A fork's control arm: {error.args[1]}") from None
    return tuple(experiments.values())


def _add_experiment(experiments: dict[tuple[str, ...], Experiment], second: Experiment, job: Job) -> None:
    """Add `second` to `experiments`, or enlarge the earlier experiment with its label to cover both."""
    first = experiments.get(second.label, second)
    if first.method != second.method:
        raise InvalidKeyError("method", f"{first.method} has the same name. Rename one of the two.")
    if first.states != second.states and job.depends_on_length(first.model):
        raise InvalidKeyError(
            "states", f"The weights of {first.model} depend on states. Write states as a list in one table."
        )
    if first.options != second.options:
        raise InvalidKeyError(
            "options", "Two experiments differ only in a credential or a stored run. Give each a name."
        )
    # The product is negative if one experiment has more seeds and the other has the larger population.
    if (first.seeds - second.seeds) * (first.population - second.population) < 0:
        raise InvalidKeyError(
            "seeds",
            f"{first.seeds} seeds of {first.population} samples and {second.seeds} of {second.population} "
            "would be merged into one experiment with the larger of both sizes. Write those sizes, or give "
            "one table a name.",
        )
    sizes = {key: max(getattr(first, key), getattr(second, key)) for key in ("states", "seeds", "population")}
    experiments[second.label] = first.model_copy(update=sizes)


def _find_reference_errors(job: Job, *, check_policies: bool) -> Iterator[tuple[KeyPath, str]]:
    """Yield a key path and a message for each invalid name or path. Checking a policy executes its file."""
    if not re.fullmatch(r"[^/\\\x00-\x1f]{1,100}", job.name) or not job.name.strip("."):
        yield ("name",), "This is the name of the run directory. Use up to 100 characters, with no slash."
    if job.prompts and not Path(job.prompts).is_dir():
        yield ("prompts",), f"There is no directory {job.prompts}. Paths are relative to the job file."
    for name, model in job.models.items():
        if model.endpoint not in job.endpoints:
            suggestion = suggest_name(model.endpoint, job.endpoints)
            yield ("models", name, "endpoint"), f"It is not a name under [endpoints]. {suggestion}"
    for name in job.mixes.keys() & job.models.keys():
        yield ("mixes", name), "A model has the same name. Rename one of them."
    for name, mix in job.mixes.items():
        try:
            if mix.policy and check_policies:
                resolve_policy(mix.policy, mix.options)
        except InputError as error:
            yield ("mixes", name, "policy"), str(error)
    for key_path, model_name in _iter_model_references(job):
        if model_name is not None and model_name not in job.models:
            yield key_path, f"{model_name!r} is not under [models]. {suggest_name(model_name, job.models)}"


def _iter_model_references(job: Job) -> Iterator[tuple[KeyPath, str | None]]:
    """Yield the key path and value of each setting outside the experiments that can name a model."""
    yield ("analysis", "summarizer"), job.analysis.summarizer
    yield ("analysis", "embedder"), job.analysis.embedder
    for name, mix in job.mixes.items():
        for member in mix.models:
            yield ("mixes", name, "models"), member
    for name, benchmark in job.benchmarks.items():
        for key in ("extractor", "judge", "audit_judge"):
            yield ("benchmarks", name, key), getattr(benchmark, key)
