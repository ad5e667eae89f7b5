"""Rejects job changes that would make new samples incomparable with the stored ones.

Only settings that a stored call depends on are protected. For example, a misspelt model name can be
corrected if that model never responded.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

import polars as pl

from tts_async import plugins
from tts_async.config.job import Job
from tts_async.config.prompts import Prompts
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.session.feedback_changes import compare_feedback, compute_grader_digests, format_grader_key
from tts_async.session.job_change import JobChange
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS

_MAX_LISTED_DIFFERENCES = 10


def get_fixed_lengths(job: Job) -> dict[str, int]:
    """Return `states` for each experiment of `job` whose model mix depends on the trajectory's length."""
    return {
        _format_label(experiment.label): experiment.states
        for experiment in job.experiments
        if job.depends_on_length(experiment.model)
    }


def get_unkeyed_settings(job: Job, model_name: str) -> dict[str, object]:
    """Return the settings of `model_name` that affect its samples, but are not part of its request keys.

    A resume keeps their stored values, and a merge rejects differences. None means "not applicable".
    """
    return {
        "neutral_sampling": job.models[model_name].neutral_sampling,
        "precision": job.get_precision(model_name),  # The resolved value: its default depends on the CPU.
    }


def compute_code_digests(job: Job) -> dict[str, str]:
    """Return the digests of the custom code that `job` generates with, keyed as in `Manifest.sources`."""
    digests = compute_grader_digests(job)
    for reference in dict.fromkeys(experiment.method for experiment in job.experiments):
        if plugins.is_custom(reference):
            path, name = plugins.get_file_path(reference), plugins.get_short_name(reference)
            digests[f"method {name}"] = plugins.compute_digest(path, name)
            digests[f"start of {name}"] = plugins.compute_digest(path, name, "start")
    for setting in dict.fromkeys(experiment.model for experiment in job.experiments):
        if (mix := job.mixes.get(setting)) and mix.policy and plugins.is_custom(mix.policy):
            path, name = plugins.get_file_path(mix.policy), plugins.get_short_name(mix.policy)
            digests[f"policy of {setting}"] = plugins.compute_digest(path, name)
    return digests


def upgrade_digests(
    digests: Mapping[str, str], stored: Sequence[tuple[str, str]], job: Job
) -> dict[str, str]:
    """Replace each of `digests` with the most complete digest of the same code in `stored`.

    `stored` has a name and a digest for each use of custom code in several runs. Legacy digests from two
    Python versions cannot be compared with each other, so if runs still disagree, the current digest of the
    code that `job` names is tried too.
    """
    upgraded = dict(digests)
    for name, digest in stored:
        if plugins.digest_matches(upgraded[name], digest):
            upgraded[name] = digest
    if mismatched := {name for name, digest in stored if not plugins.digest_matches(digest, upgraded[name])}:
        with suppress(OSError, InputError):
            for name, digest in compute_code_digests(job).items():
                if name in mismatched and plugins.digest_matches(upgraded[name], digest):
                    upgraded[name] = digest
    return upgraded


def may_be_same_model(first_name: str, second_name: str) -> bool:
    """Return whether two served names can refer to one model, such as a path and its source repository."""
    # Paths in Hugging Face's cache have the form models--OWNER--NAME/snapshots/REVISION.
    first_parts, second_parts = (
        re.split(r"/|--", name.lower().strip("/").removesuffix(".gguf")) for name in (first_name, second_name)
    )
    return first_parts[-1] in second_parts or second_parts[-1] in first_parts


def _format_label(label: tuple[str, ...]) -> str:
    return " / ".join(filter(None, label))


def check_compatibility(change: JobChange) -> None:
    """Raise InputError if `change` conflicts with the stored samples of its run."""
    directory, job = change.run.directory, change.new_job
    if change.run.manifest.imported_from:
        raise InputError(f"{directory} contains imported trajectories. Choose another directory with --out.")
    if differences := find_differences(change):
        raise InputError(
            f"{job.file or job.name}: new samples would not be comparable with those in {directory}:"
            f"{format_differences(differences)}\n"
            "Undo the change, give the changed model, mix, method or problem a new name, retire the old one "
            "with `tts-async drop`, or start a new run with --out (OUT= with make). The stored settings and "
            f"prompts are in {directory}/manifest.json."
        )


def get_used_experiments(dependencies: pl.DataFrame) -> set[str]:
    """Return the keys of `Manifest.lengths` that `dependencies` refers to."""
    return set(map(_format_label, dependencies.select(EXPERIMENT_COLUMNS).unique().rows()))


def get_used_sources(dependencies: pl.DataFrame) -> set[str]:
    """Return the keys of `Manifest.sources` that `dependencies` may refer to."""
    methods, settings = dependencies["method"].unique(), dependencies["model"].unique()
    method_keys = {f"{prefix} {method}" for method in methods for prefix in ("method", "start of")}
    grader_keys = set(map(format_grader_key, dependencies["benchmark"].unique()))
    return method_keys | grader_keys | {f"policy of {setting}" for setting in settings}


def get_used_prompts(dependencies: pl.DataFrame) -> set[str]:
    """Return the keys of `Manifest.prompts` that `dependencies` may refer to."""
    keys = set()
    for variant, role in dependencies.select("variant", "role").unique().rows():
        experiment_name = variant.partition(" ")[0]
        for prompt in (role, "format_own", "format_boxed"):
            keys |= {prompt, f"{experiment_name}/{prompt}"}
    return keys


def find_differences(change: JobChange) -> list[str]:
    """Return a description of each part of `change` that a stored call depends on."""
    return [
        *_compare_models(change),
        *_compare_lengths(change),
        *_compare_questions(change),
        *_compare_columns(change),
        *_compare_prompts(change),
        *_compare_code(change),
        *compare_feedback(change),
    ]


def format_differences(differences: list[str]) -> str:
    """Return the first `differences` as indented lines, each preceded by a newline."""
    lines = differences[:_MAX_LISTED_DIFFERENCES]
    if omitted_count := len(differences) - len(lines):
        lines.append(f"and {omitted_count} more")
    return "".join(f"\n  {line}" for line in lines)


def _compare_models(change: JobChange) -> Iterator[str]:
    """Yield a difference for each changed setting of a model or mix that has stored calls."""
    stored_job, job, dependencies = change.old_job, change.new_job, change.dependencies
    for name in sorted(job.models.keys() & set(dependencies["drawn"])):
        old, new = _get_model_identity(stored_job, name), _get_model_identity(job, name)
        if (old["max_tokens"] or 0) < (new["max_tokens"] or 0):
            old_limit, new_limit = old.pop("max_tokens"), new.pop("max_tokens")
            yield from _check_raised_max_tokens(change.run, name, old_limit, new_limit)
        yield from _compare_settings(f"models.{name}", old, new)
    for name in sorted({*job.models, *job.mixes} & set(dependencies["model"])):
        old, new = _get_mix_identity(stored_job, name), _get_mix_identity(job, name)
        yield from _compare_settings(f"mixes.{name}", old, new)


def _check_raised_max_tokens(run: Run, model: str, old_limit: int, new_limit: int) -> Iterator[str]:
    """Yield a difference if a stored response reached `old_limit`. Otherwise that limit had no effect."""
    # `turn.using` can override the limit for one call.
    has_override = pl.col("settings").str.json_path_match("$.max_tokens").is_not_null()
    is_truncated = (pl.col("finish_reason") == "length") | (pl.col("output_tokens") >= old_limit)
    calls = run.calls().filter(~has_override, stage="generate", drawn=model)
    truncated_count, call_count = (
        calls.select(is_truncated.sum(), pl.len()).collect(engine="streaming").row(0)
    )
    if truncated_count:
        yield (
            f"models.{model}.max_tokens was {old_limit}, is now {new_limit}, and {truncated_count:,} of its "
            f"{call_count:,} stored responses reached the old limit. The others cannot be kept either: they "
            "are the short ones, so resampling only the truncated ones would leave too few long responses."
        )


def _compare_lengths(change: JobChange) -> Iterator[str]:
    """Yield a difference for each started experiment whose `states` changed, if its mix depends on that."""
    started_experiments = get_used_experiments(change.dependencies)
    for name, states in get_fixed_lengths(change.new_job).items():
        old_states = change.run.manifest.lengths.get(name, states)
        if name in started_experiments and old_states != states:
            yield f"the mix of {name} depends on its length: states was {old_states}, is now {states}"


def _get_model_identity(job: Job, name: str) -> dict[str, Any]:
    model = job.models[name]
    return model.get_identity() | {"simulated": job.endpoints[model.endpoint].serve == "simulator"}


def _get_mix_identity(job: Job, name: str) -> dict[str, Any]:
    if name not in job.mixes:
        return {}
    mix = job.redact_secrets().mixes[name]
    policy = mix.policy and plugins.get_short_name(mix.policy)
    return mix.model_dump(mode="json") | {"policy": policy, "concentration": mix.concentration or None}


def _compare_settings(table: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{table}.{key} was {old.get(key)!r}, is now {new.get(key)!r}"


def _compare_questions(change: JobChange) -> Iterator[str]:
    """Yield a difference for each problem with stored calls whose question or answer format changed."""

    def join_messages(problem: Problem) -> str:
        return "\n".join([*(message.content for message in problem.history), problem.question])

    for benchmark, problem_id in (
        change.dependencies.select("benchmark", "problem").unique().sort(pl.all()).rows()
    ):
        if versions := change.get_problem_versions(benchmark, problem_id):
            old, new = versions
            old_text, new_text = join_messages(old), join_messages(new)
            if (old_text, old.own_format) != (new_text, new.own_format):
                yield f"problem {problem_id!r} of {benchmark}: {_describe_edit(old_text, new_text)}"


def _compare_columns(change: JobChange) -> Iterator[str]:
    """Yield a difference for each changed problem column that a method with stored calls reads."""
    columns_by_label = {
        experiment.label: (*experiment.columns, *filter(None, [experiment.initial_answer]))
        for experiment in (*change.new_job.experiments, *change.old_job.experiments)
        if experiment.columns or experiment.initial_answer
    }
    if not columns_by_label:
        return
    groups = change.dependencies.select(*EXPERIMENT_COLUMNS, "problem").unique().sort(pl.all())
    for benchmark, method, variant, model, problem_id in groups.rows():
        columns = columns_by_label.get((benchmark, method, variant, model))
        if not (columns and (versions := change.get_problem_versions(benchmark, problem_id))):
            continue
        if plugins.ANY_COLUMN in columns:  # The method may read every exposed column.
            old_names = _get_exposed_columns(change.old_job, benchmark)
            new_names = _get_exposed_columns(change.new_job, benchmark) or []
            if old_names is not None and set(old_names) != set(new_names):
                setting = f"benchmarks.{benchmark}.expose_columns"
                yield f"{setting}, which {method} reads, was {old_names}, is now {new_names}"
                return
            columns = (*columns, *new_names)
        for column, edit in _find_column_edits(*versions, columns):
            yield f"problem {problem_id!r} of {benchmark}, column {column}, which {method} reads: {edit}"


def _get_exposed_columns(job: Job, benchmark: str) -> list[str] | None:
    settings = job.benchmarks.get(benchmark)
    return None if settings is None or settings.expose_columns is None else list(settings.expose_columns)


def _find_column_edits(old: Problem, new: Problem, columns: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each of `columns` that differs between `old` and `new`, and a description."""
    if old.columns != new.columns:
        new_columns = Problem.from_row(new.to_row()).columns  # As they would be read back from the store.
        for column in columns:
            if (old_value := old.columns.get(column)) != (new_value := new_columns.get(column)):
                yield column, _describe_edit(str(old_value), str(new_value))


def _compare_prompts(change: JobChange) -> Iterator[str]:
    """Yield a difference for each edited prompt that a stored call used, including its answer format."""
    experiments = (*change.old_job.experiments, *change.new_job.experiments)
    names_by_label = {experiment.label: experiment.name for experiment in experiments}
    problems = {**change.new_problems, **change.old_problems}
    used_prompts: set[tuple[str | None, str]] = set()  # Each is an experiment's name and a role.
    rows = change.dependencies.select(*EXPERIMENT_COLUMNS, "problem", "role").unique().rows()
    for benchmark, method, variant, model, problem_id, role in rows:
        name = names_by_label.get((benchmark, method, variant, model))
        problem = problems.get((benchmark, problem_id))
        format_role = "format_own" if problem and problem.own_format else "format_boxed"
        used_prompts |= {(name, role), (name, format_role)}
    old_prompts, new_prompts = Prompts(change.run.manifest.prompts), Prompts(change.new_prompts)
    for name, role in sorted(used_prompts, key=str):
        old_text = old_prompts.for_experiment(name).texts.get(role)
        new_text = new_prompts.for_experiment(name).texts.get(role)
        if old_text is not None and new_text is not None and old_text != new_text:
            yield f"prompt {role}.txt{f' of {name}' if name else ''}: {_describe_edit(old_text, new_text)}"


def _describe_edit(old: str, new: str) -> str:
    """Return excerpts of `old` and `new` around their first difference."""
    index = len(commonprefix([old, new]))  # noqa: RUF071 (these are texts, not paths)
    excerpt = slice(max(0, index - 20), index + 30)
    return f"{old[excerpt]!r} is now {new[excerpt]!r}"


def _compare_code(change: JobChange) -> Iterator[str]:
    """Yield a difference for each custom method or policy whose code changed after it gave samples."""
    run, dependencies = change.run, change.dependencies
    old, new = run.manifest.sources, change.new_digests
    changed = {name for name in new.keys() & old if not plugins.digest_matches(old[name], new[name])}
    if not changed:
        return
    # A method that crashed before it produced a second state may still be fixed, except for its `start`.
    last_steps = run.open_table("answers").scan().group_by("method").agg(pl.max("step")).collect().rows()
    protected = {f"start of {method}" for method, _ in last_steps}
    protected |= {f"method {method}" for method, step in last_steps if step > 1}
    protected |= {f"policy of {setting}" for setting in dependencies["model"].unique()}
    for name in sorted(changed & protected):
        yield f"the code of the {name} has changed"
