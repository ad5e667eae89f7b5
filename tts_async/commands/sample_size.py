"""The `plan --gain` option: estimate from a pilot how many problems and seeds would detect a gain."""

from typing import NamedTuple

from tts_async.config.job import Job
from tts_async.errors import InputError
from tts_async.store.run import Run
from tts_async.utils.text import format_count, format_usd

_MAX_LISTED_SIZES = 4


class TargetGain(NamedTuple):
    """A difference to detect: in accuracy, or in net win rate if the pilot has scores but no accuracy."""

    points: float  # In percentage points.
    between: tuple[str, str] | None = None  # The two experiments, named as for `compare`.


def describe_sample_sizes(pilot: Run | None, gain: TargetGain, problem_count: int) -> list[str]:
    """Return lines that list the cheapest sample sizes with 80% power to detect `gain`.

    `problem_count` is the number of problems that the job has.
    """
    from tts_async.pipeline.analysis.inference.power import SampleSize, estimate_sample_sizes

    if pilot is None:
        raise InputError(
            "--gain requires a pilot. Run at least ten problems, and pass that run directory as --pilot."
        )
    metrics = set(pilot.result("metrics")["metric"])
    is_scored = "best_score" in metrics and "accuracy" not in metrics
    quantity = "net win rate on best score" if is_scored else "accuracy"
    if not 0.5 <= gain.points < 100:
        raise InputError(
            f"--gain is in percentage points of {quantity}, from 0.5 to under 100. For five points, pass 5."
        )
    treatment, baseline = gain.between or _find_default_pair(pilot.manifest.job)
    sizes = estimate_sample_sizes(
        pilot, treatment, baseline, gain.points / 100, "best_score" if is_scored else "accuracy"
    )

    def format_size(size: SampleSize) -> str:
        costs = [f"{size.tokens:,.0f} output tokens"] if size.tokens else []
        costs += [format_usd(size.usd)] if size.usd else []
        counts = f"{format_count(size.problem_count, 'problem')} and {format_count(size.seed_count, 'seed')}"
        return f"{counts} ({', '.join(costs)})" if costs else counts

    # List a more expensive size only if it needs at least 10% fewer problems than the previous one.
    listed_sizes = [sizes[0]]
    for size in sizes[1:]:
        if size.problem_count < 0.9 * listed_sizes[-1].problem_count:
            listed_sizes.append(size)
    lines = [
        f"To detect a difference of {gain.points:g} points of {quantity} between {treatment} and {baseline} "
        f"with 80% power, the cheapest job has {format_size(sizes[0])}. Costs cover generation for both."
    ]
    if is_scored:
        lines.append(f"That is, {treatment} wins {50 + gain.points / 2:g}% of pairings on the same problem.")
    lines += [f"  Or {format_size(size)}." for size in listed_sizes[1:_MAX_LISTED_SIZES]]
    job_problems = format_count(problem_count, "problem")
    feasible_size = next((size for size in sizes if size.problem_count <= problem_count), None)
    if feasible_size is None:
        lines.append(f"According to the pilot, this job's {job_problems} are too few.")
    elif feasible_size is not sizes[0]:
        lines.append(f"The cheapest job within this job's {job_problems} has {format_size(feasible_size)}.")
    if all(experiment.seeds == 1 for experiment in pilot.manifest.job.experiments):
        lines.append("The pilot has one seed, so it cannot show how much additional seeds would help.")
    return lines


def _find_default_pair(job: Job) -> tuple[str, str]:
    """Return the first mix of `job` and its primary model, or else a sequential method and its control."""
    settings = dict.fromkeys(experiment.model for experiment in job.experiments)
    for name in settings:
        if name in job.mixes and job.get_members(name)[0] in settings:
            return name, job.get_members(name)[0]
    for experiment in job.experiments:
        if control := job.find_control(experiment):
            return experiment.method_name, control.method_name
    raise InputError("Name the two experiments with --between A B, as for compare.")
