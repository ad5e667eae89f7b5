"""Detects changes to the feedback that stored trajectories have received from tests, graders and programs."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import polars as pl

from tts_async import plugins
from tts_async.config.benchmark import Benchmark
from tts_async.config.job import Job
from tts_async.datasets.code_tests import CodeTests, has_code_tests
from tts_async.datasets.problem import Problem
from tts_async.sandbox.execution import Limits
from tts_async.session.job_change import JobChange


def format_grader_key(benchmark: str) -> str:
    """Return the key in `Manifest.sources` of the exposed grader of `benchmark`."""
    return f"exposed grader of {benchmark}"


def compute_grader_digests(job: Job) -> dict[str, str]:
    """Return the digests of the exposed graders of `job`, keyed as in `Manifest.sources`."""
    digests = {}
    for name in dict.fromkeys(experiment.benchmark for experiment in job.experiments):
        if job.benchmarks[name].expose_grader:
            reference = job.benchmarks[name].grader_name
            path, short_name = plugins.get_file_path(reference), plugins.get_short_name(reference)
            digests[format_grader_key(name)] = plugins.compute_digest(path, short_name)
    return digests


def compare_feedback(change: JobChange) -> Iterator[str]:
    """Yield a difference for each part of `change` that would give a stored trajectory other feedback."""
    is_execution = pl.col("name").is_in(["evaluate_answer", "run_code", "tool"])
    steps = change.run.open_table("steps").scan().filter(is_execution)
    executions = steps.select("benchmark", "problem", "name").unique().collect(engine="streaming")
    evaluations = executions.filter(name="evaluate_answer").sort(pl.all())
    executed_benchmarks, evaluated_benchmarks = set(executions["benchmark"]), set(evaluations["benchmark"])
    # A custom policy sees scores as soon as its benchmark gives feedback.
    policy_mixes = [name for name, mix in change.new_job.mixes.items() if plugins.is_custom(mix.policy or "")]
    policy_benchmarks = set(change.dependencies.filter(pl.col("model").is_in(policy_mixes))["benchmark"])
    for name in sorted(change.new_job.benchmarks.keys() & change.old_job.benchmarks):
        old, new = change.old_job.benchmarks[name], change.new_job.benchmarks[name]
        old_source, new_source = _describe_feedback(old), _describe_feedback(new)
        if old_source != new_source and name in evaluated_benchmarks | policy_benchmarks:
            yield f"the feedback of benchmarks.{name} was {old_source}, is now {new_source}"
        elif name in evaluated_benchmarks:
            yield from _compare_grader_code(change, name)
        if name in executed_benchmarks:
            yield from _compare_limits(name, old, new)
    for name, problem_id in evaluations.select("benchmark", "problem").rows():
        yield from _compare_feedback_inputs(change, name, problem_id)


def _compare_grader_code(change: JobChange, benchmark: str) -> Iterator[str]:
    key = format_grader_key(benchmark)
    old, new = change.run.manifest.sources.get(key), change.new_digests.get(key)
    if old and new and not plugins.digest_matches(old, new):
        yield f"the code of the {key} has changed"


def _compare_limits(name: str, old: Benchmark, new: Benchmark) -> Iterator[str]:
    """Yield a difference for each sandbox limit of the benchmark `name` that changed from `old` to `new`."""
    old_limits, new_limits = asdict(Limits(**old.limits)), asdict(Limits(**new.limits))
    for limit in old_limits:
        if old_limits[limit] != new_limits[limit]:
            yield f"benchmarks.{name}.limits.{limit} was {old_limits[limit]}, is now {new_limits[limit]}"


def _compare_feedback_inputs(change: JobChange, benchmark: str, problem_id: str) -> Iterator[str]:
    """Yield a difference if the part of a problem that its feedback depends on has changed."""
    settings = change.new_job.benchmarks.get(benchmark)
    if settings and (versions := change.get_problem_versions(benchmark, problem_id)):
        old, new = versions
        if old != new and _get_feedback_inputs(old, settings) != _get_feedback_inputs(new, settings):
            part = "data of its exposed grader" if settings.expose_grader else "public tests"
            yield f"problem {problem_id!r} of {benchmark}: the {part} changed"


def _describe_feedback(benchmark: Benchmark) -> str:
    if benchmark.expose_grader:
        return f"the exposed grader {plugins.get_short_name(benchmark.grader_name)}"
    return "public tests" if benchmark.has_feedback else "none"


def _get_feedback_inputs(problem: Problem, benchmark: Benchmark) -> object:
    """Return the parts of `problem` that its feedback depends on, apart from its question and limits."""
    if benchmark.expose_grader:
        stored = Problem.from_row(problem.to_row())
        return stored.golds, stored.details, stored.columns
    if has_code_tests(problem):
        return replace(CodeTests.from_details(problem.details or ""), hidden=[], limits={})
    return None
