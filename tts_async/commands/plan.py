"""The `plan` command: estimate a job's calls, tokens, cost and time without calling a model.

The critical path is the longest sequence of calls in one trajectory that must wait for one another.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl
from joblib import cpu_count

from tts_async.commands.preview import preview_problems
from tts_async.commands.sample_size import TargetGain, describe_sample_sizes
from tts_async.config.job import Job, get_base_setting
from tts_async.datasets.loader import measure_benchmark
from tts_async.messages import TRUNCATED_REASONS
from tts_async.models.client.usage_totals import UsageTotals, read_usage_totals
from tts_async.pipeline.generation.admission import (
    compute_mean_reservation,
    estimate_concurrency,
    estimate_duration_with_budget,
    estimate_unconstrained_budget,
)
from tts_async.pipeline.generation.dry_run import prepare_experiments
from tts_async.pipeline.generation.estimates import (
    DISTINCT_ANSWER_FRACTION,
    LOCAL_EMBEDDER_LABEL,
    SHORT_REPLY_TOKENS,
    TOKENS_PER_SECOND,
    CallEstimate,
    UsageEstimator,
)
from tts_async.pipeline.generation.experiment import PreparedExperiment
from tts_async.pipeline.generation.scheduler import compute_max_queued_calls
from tts_async.pipeline.preflight import describe_missing_libraries
from tts_async.pipeline.runner import get_default_run_directory
from tts_async.session.inputs import check_trajectory_count, read_inputs
from tts_async.store import manifest
from tts_async.store.run import Run
from tts_async.store.schemas import EXPERIMENT_COLUMNS
from tts_async.utils.text import format_count, format_usd

STAGES = ("generate", "grade", "summarize", "embed")
# Without a pilot, replies are assumed to use this fraction of `max_tokens`.
ASSUMED_REPLY_FRACTION = 0.25
# The local embedder is omitted from the plan if it takes less time than this.
_MIN_LOCAL_EMBEDDER_SECONDS = 60
# A model is marked as truncated if at least this fraction of its replies in the pilot reached `max_tokens`.
_MIN_TRUNCATED_FRACTION = 0.05


@dataclass
class PlanLine:
    """The estimated totals for one model in one stage."""

    stage: str
    model: str
    calls: float = 0.0
    input_tokens: float = 0.0
    output_tokens: float = 0.0
    usd: float | None = 0.0  # None if a price is unknown.
    seconds: float = 0.0  # The sum of the calls' durations, until `plan_job` converts it to wall-clock time.
    measured: bool = True
    truncated: bool = False  # The pilot's replies reached `max_tokens`, so their full lengths are unknown.

    @property
    def basis(self) -> str:
        """The source of the reply lengths."""
        return "truncated" if self.truncated else "measured" if self.measured else "assumed"

    def add_usage(self, usage: CallEstimate | PlanLine, multiplier: float = 1.0) -> None:
        """Add the tokens, cost and time of `usage`, scaled by `multiplier`. `calls` is not changed."""
        self.input_tokens += multiplier * usage.input_tokens
        self.output_tokens += multiplier * usage.output_tokens
        self.usd = None if self.usd is None or usage.usd is None else self.usd + multiplier * usage.usd
        self.seconds += multiplier * usage.seconds
        self.measured &= usage.measured


@dataclass(frozen=True)
class Plan:
    lines: list[PlanLine]
    total: PlanLine
    notes: list[str]
    preview: list[str]  # The text blocks of `preview_problems`.


async def plan_job(job: Job, pilot_directory: Path | None, gain: TargetGain | None = None) -> Plan:
    """Return the estimated usage of `job`, by stage and model.

    Reply lengths and speeds come from the run in `pilot_directory`, which defaults to the job's run directory
    if that exists. With `gain`, the notes include the sample sizes needed to detect it.
    """
    if pilot_directory is None and (get_default_run_directory(job) / manifest.MANIFEST_FILE).exists():
        pilot_directory = get_default_run_directory(job)
    pilot = Run(pilot_directory) if pilot_directory else None
    pilot_usage = read_usage_totals(pilot) if pilot else UsageTotals()
    inputs = read_inputs(job, download=False)
    benchmark_sizes = {
        name: measure_benchmark(job.benchmarks[name], inputs.problems.get(name, ()))
        for name in {experiment.benchmark for experiment in job.experiments}
    }
    problem_counts = {name: count for name, (count, _) in benchmark_sizes.items()}
    check_trajectory_count(job, problem_counts)
    sample_size_notes = describe_sample_sizes(pilot, gain, sum(problem_counts.values())) if gain else []
    job, experiments = await prepare_experiments(inputs.job, inputs.prompts, inputs.problems)

    estimator = UsageEstimator(job, pilot_usage, problem_counts, ASSUMED_REPLY_FRACTION)
    lines, critical_path_seconds = _build_lines(estimator, experiments, benchmark_sizes)
    lines = [line for line in lines if not _is_negligible(job, line)]
    total = _sum_lines(job, lines, critical_path_seconds)

    notes = describe_missing_libraries(job, get_default_run_directory(job))
    notes.append("The estimate covers the whole job, including stored answers.")
    generation_lines = [line for line in lines if line.stage == "generate"]
    if critical_path_seconds > _estimate_stage_seconds(job, generation_lines):
        notes.append(
            "The longest trajectory determines the generation time, because its calls are sequential."
        )
    concurrency = _estimate_concurrency_by_setting(experiments, problem_counts)
    notes += _apply_budget_delay(
        job, total, generation_lines, critical_path_seconds, sum(problem_counts.values()), concurrency.total()
    )
    notes += _describe_model_swaps(job, experiments, generation_lines, max(concurrency.values()))
    notes += _mark_truncated_lines(job, pilot, generation_lines) if pilot else []
    notes += _describe_early_stopping(job, pilot)
    notes += _describe_counting_rules(job, experiments, lines)
    if pilot:
        qualifier = ", which is simulated" if pilot.manifest.simulated else ""
        notes.append(f"Measured on {pilot_directory}{qualifier}.")
    if any(not line.measured and line.stage != "embed" for line in lines):
        worst_case = UsageEstimator(job, pilot_usage, problem_counts, max_tokens_fraction=1.0)
        worst_case_lines, _ = _build_lines(worst_case, experiments, benchmark_sizes)
        notes += _describe_assumptions(worst_case_lines)
    notes += _describe_budget_coverage(job, total.usd)
    if causes := dict.fromkeys(filter(None, (prepared.unknown_calls_cause for prepared in experiments))):
        minimum = f", but at least {format_usd(total.usd)}" if total.usd else ""
        notes = [f"The total is unknown{minimum}. Every figure above is a lower bound.", *causes, *notes]
        total.usd = None
    for line in lines:
        line.seconds = _estimate_wall_seconds(job, [line])
    return Plan(lines, total, notes + sample_size_notes, await preview_problems(inputs, experiments))


def _is_negligible(job: Job, line: PlanLine) -> bool:
    return (
        line.model == LOCAL_EMBEDDER_LABEL
        and _estimate_wall_seconds(job, [line]) < _MIN_LOCAL_EMBEDDER_SECONDS
    )


def _sum_lines(job: Job, lines: list[PlanLine], critical_path_seconds: float) -> PlanLine:
    """Return the total of `lines`. Its `seconds` is the wall-clock time of all stages, one after another."""
    total = PlanLine("total", "", calls=sum(line.calls for line in lines))
    for line in lines:
        total.add_usage(line)
    seconds = {
        stage: _estimate_stage_seconds(job, [line for line in lines if line.stage == stage])
        for stage in STAGES
    }
    seconds["generate"] = max(seconds["generate"], critical_path_seconds)
    total.seconds = sum(seconds.values())
    return total


def _describe_assumptions(worst_case_lines: list[PlanLine]) -> Iterator[str]:
    """Yield the assumptions about unmeasured models, and the cost of `worst_case_lines` if it is known."""
    yield (
        f"Assumed: replies use {ASSUMED_REPLY_FRACTION:.0%} of max_tokens, verdicts and summaries use "
        f"{SHORT_REPLY_TOKENS} tokens, and each call generates {TOKENS_PER_SECOND:.0f} tokens/s. "
        "To measure these, run a few problems and pass that run directory as --pilot."
    )
    if worst_case_usd := sum(line.usd or 0.0 for line in worst_case_lines):
        yield f"If every answer reached max_tokens, the cost would be {format_usd(worst_case_usd)}."


def _describe_budget_coverage(job: Job, total_usd: float | None) -> Iterator[str]:
    """Yield a note if the budget of `job` is less than `total_usd`."""
    if job.budget_usd is not None and total_usd and total_usd > job.budget_usd:
        qualifier = "at least" if any(experiment.stop for experiment in job.experiments) else "about"
        fraction = job.budget_usd / total_usd
        yield f"The budget of {format_usd(job.budget_usd)} covers {qualifier} {fraction:.0%} of the problems."


def _estimate_concurrency_by_setting(
    experiments: list[PreparedExperiment], problem_counts: dict[str, int]
) -> Counter[str]:
    """Return the number of calls that each model setting could have in flight if nothing limited it."""
    concurrency = Counter[str]()
    for prepared in experiments:
        experiment = prepared.experiment
        trajectory_count = problem_counts[experiment.benchmark] * experiment.seeds
        concurrency[experiment.model] += trajectory_count * estimate_concurrency(prepared)
    return concurrency


def _apply_budget_delay(
    job: Job,
    total: PlanLine,
    generation_lines: list[PlanLine],
    critical_path_seconds: float,
    problem_count: int,
    concurrency: int,
) -> list[str]:
    """Return a note if the budget limits `concurrency`, and add the resulting delay to `total.seconds`.

    `concurrency` is the number of calls that the job could have in flight if nothing limited it.
    """
    budget_usd = job.budget_usd
    usd = total.usd
    call_seconds = sum(line.seconds for line in generation_lines)
    if not (budget_usd and usd and call_seconds):
        return []
    sufficient_usd = estimate_unconstrained_budget(job, usd, concurrency)
    if budget_usd >= sufficient_usd:
        return []
    remedy = f"A budget_usd of about {format_usd(sufficient_usd)} would remove this limit, at no extra cost."
    if budget_usd < usd:
        return [f"As the budget runs out, it also limits the calls in flight. {remedy}"]
    # The mean number of calls in flight that the endpoints' limits allow.
    capacity = call_seconds / _estimate_stage_seconds(job, generation_lines)
    estimate_seconds = partial(
        estimate_duration_with_budget,
        total_usd=usd,
        problem_count=problem_count,
        total_call_seconds=call_seconds,
        chain_seconds=critical_path_seconds,
        capacity=capacity,
        reservation_usd=compute_mean_reservation(job),
    )
    unlimited_seconds, limited_seconds = estimate_seconds(math.inf), estimate_seconds(budget_usd)
    if limited_seconds < 1.1 * unlimited_seconds:  # A delay of less than 10% is ignored.
        return []
    total.seconds += limited_seconds - unlimited_seconds
    return [
        "The budget limits the calls in flight, because each call reserves its worst-case cost and a problem "
        "starts only if it can be finished. Generation takes about "
        f"{limited_seconds / unlimited_seconds:.1f} times as long. {remedy}"
    ]


def _describe_model_swaps(
    job: Job, experiments: list[PreparedExperiment], generation_lines: list[PlanLine], max_concurrency: int
) -> Iterator[str]:
    """Yield an upper bound on the number of swaps for each endpoint that loads one model at a time.

    While a call waits for its model, each other model is loaded at most once. `max_concurrency` is the
    largest number of calls that one model setting could have in flight.
    """
    reply_tokens = max((line.output_tokens / line.calls for line in generation_lines), default=1)
    # If not all calls can be queued at once, the swaps are repeated for each batch of calls.
    batch_count = math.ceil(max_concurrency / compute_max_queued_calls(reply_tokens, swaps=True))

    def get_served_names(endpoint_name: str, models: Iterable[str]) -> set[str]:
        return {job.models[name].name for name in models if job.models[name].endpoint == endpoint_name}

    for name, endpoint in job.endpoints.items():
        if not endpoint.swap or len(get_served_names(name, job.get_used_models())) < 2:
            continue
        sequential_calls = 1  # The longest critical path, in calls, among experiments with several models.
        for prepared in experiments:
            models = {*prepared.mixer.models, *prepared.named_models}
            if len(models) > 1 and get_served_names(name, models):
                experiment = prepared.experiment
                # Samples that stop on agreement are requested in waves, at worst of one sample each.
                wave_count = experiment.population if experiment.stop and experiment.states == 1 else 1
                sequential_calls = max(sequential_calls, wave_count * prepared.count_sequential_calls())
        other_model_count = max(0, len(get_served_names(name, job.get_generation_models())) - 1)
        swap_count = other_model_count * sequential_calls * batch_count
        swap_count += sum(job.models[model].endpoint == name for model in job.get_evaluation_models())
        yield (
            f"endpoints.{name} loads one model at a time, with at most about {swap_count:,} swaps. "
            "Their time is not included."
        )


def _mark_truncated_lines(job: Job, pilot: Run, generation_lines: list[PlanLine]) -> Iterator[str]:
    """Mark the lines of models whose replies `pilot` truncated, and yield a note for each.

    A truncated reply gives only a lower bound on its length.
    """
    calls = pilot.calls().filter(stage="generate").group_by("drawn")
    is_truncated = pl.col("finish_reason").is_in(TRUNCATED_REASONS)
    fractions = dict(calls.agg(is_truncated.mean()).collect(engine="streaming").rows())
    for line in generation_lines:
        pilot_model = line.model if line.model in fractions else get_base_setting(line.model)
        if not (fraction := fractions.get(pilot_model)):
            continue
        pilot_max_tokens = pilot.manifest.job.models[pilot_model].max_tokens or 0
        max_tokens = job.models[line.model].max_tokens or 0
        if max_tokens > pilot_max_tokens or fraction >= _MIN_TRUNCATED_FRACTION:
            line.truncated = True
            consequence = "Truncated replies are often incorrect."
            if max_tokens > pilot_max_tokens:
                consequence = f"With max_tokens = {max_tokens:,}, its estimates are lower bounds."
            yield (
                f"The pilot truncated {fraction:.0%} of {line.model}'s replies at {pilot_max_tokens:,} "
                f"tokens. {consequence}"
            )


def _describe_early_stopping(job: Job, pilot: Run | None) -> list[str]:
    """Return a note if an experiment has `stop`, with the fraction of its answers that `pilot` generated."""
    labels = [experiment.label for experiment in job.experiments if experiment.stop]
    if not labels:
        return []
    note = "Experiments that stop on agreement are counted at their full length, which is an upper bound."
    if pilot:
        stopping = pl.DataFrame(labels, EXPERIMENT_COLUMNS, orient="row")
        plan = pilot.read_plan().join(stopping, on=EXPERIMENT_COLUMNS)
        stored = pilot.read_planned_rows("answers", plan).group_by("index").len()
        finished = plan.with_row_index().join(stored, on="index").filter(pl.col("len") >= pl.col("answers"))
        if finished.height:
            fraction = finished.select(pl.sum("answers") / pl.sum("asked_answers")).item()
            note += f" Those that finished in {pilot.directory} made {fraction:.0%} of their answers."
    return [note]


def _describe_counting_rules(
    job: Job, experiments: list[PreparedExperiment], lines: list[PlanLine]
) -> Iterator[str]:
    """Yield notes on how adaptive methods, extractors and embedders are counted."""
    adaptive_methods = (
        prepared.experiment.method_name for prepared in experiments if prepared.has_variable_calls
    )
    if names := ", ".join(dict.fromkeys(adaptive_methods)):
        yield f"The calls of {names} depend on the replies. They are counted as if no two replies agreed."
    if any(job.benchmarks[experiment.benchmark].extractor for experiment in job.experiments):
        yield f"The extractor is assumed to read {DISTINCT_ANSWER_FRACTION:.0%} of the answers."
    if any(line.model == LOCAL_EMBEDDER_LABEL for line in lines):
        yield f"The local embedder's time assumes this machine's {format_count(cpu_count(), 'core')}."
    elif any(line.stage == "embed" for line in lines):
        yield "For the embed stage, the calls column counts texts, which are sent in batches."


def _build_lines(
    estimator: UsageEstimator,
    experiments: list[PreparedExperiment],
    benchmark_sizes: dict[str, tuple[int, float]],
) -> tuple[list[PlanLine], float]:
    """Return a line for each stage and model that makes calls, and the critical path in seconds.

    `benchmark_sizes` has each benchmark's problem count and mean question length.
    """
    lines: dict[tuple[str, str], PlanLine] = {}
    critical_path_seconds = 0.0
    for prepared in experiments:
        experiment = prepared.experiment
        problem_count, question_length = benchmark_sizes[experiment.benchmark]
        trajectory_seconds = 0.0
        for estimate in estimator.estimate_trajectory(prepared, question_length):
            line = lines.setdefault(
                (estimate.stage, estimate.model), PlanLine(estimate.stage, estimate.model)
            )
            call_count = estimate.calls * problem_count * experiment.seeds
            line.calls += call_count
            line.add_usage(estimate, call_count)
            if estimate.stage == "generate":
                trajectory_seconds += estimate.calls * estimate.seconds / experiment.population
        critical_path_seconds = max(critical_path_seconds, trajectory_seconds)
    used_lines = (line for line in lines.values() if line.calls)
    return sorted(used_lines, key=lambda line: STAGES.index(line.stage)), critical_path_seconds


def _estimate_stage_seconds(job: Job, lines: list[PlanLine]) -> float:
    """Return the wall-clock time of the `lines` of one stage, which is that of its slowest endpoint."""
    lines_by_endpoint: dict[str, list[PlanLine]] = {}
    for line in lines:
        endpoint = line.model if line.model == LOCAL_EMBEDDER_LABEL else job.models[line.model].endpoint
        lines_by_endpoint.setdefault(endpoint, []).append(line)
    return max((_estimate_wall_seconds(job, group) for group in lines_by_endpoint.values()), default=0.0)


def _estimate_wall_seconds(job: Job, lines: list[PlanLine]) -> float:
    """Return the wall-clock time of `lines`, which share an endpoint, under its most restrictive limit."""
    if lines[0].model == LOCAL_EMBEDDER_LABEL:
        return float(lines[0].seconds / cpu_count())
    endpoint = job.endpoints[job.models[lines[0].model].endpoint]
    request_count = sum(line.calls for line in lines if line.stage != "embed")
    token_count = sum(line.input_tokens + line.output_tokens for line in lines)
    return max(
        sum(line.seconds for line in lines) / endpoint.max_concurrency,
        60 * request_count / (endpoint.requests_per_minute or math.inf),
        60 * token_count / (endpoint.tokens_per_minute or math.inf),
    )
