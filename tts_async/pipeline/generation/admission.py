"""Admission control: start only the problems that the budget can pay for through all stages."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from tts_async.config.job import Job
from tts_async.models.client.budget import AT_RISK_FRACTION, TEMPLATE_TOKENS, BudgetHold
from tts_async.models.client.client import Client
from tts_async.models.client.cost_control import CostController, widen_bound
from tts_async.models.providers import select_dialect
from tts_async.pipeline.generation.backlog import PendingTrajectory
from tts_async.pipeline.generation.estimates import DISTINCT_ANSWER_FRACTION, UsageEstimator
from tts_async.pipeline.generation.experiment import PreparedExperiment

# The shortest replies arrive first, so cost estimates for unfinished work are biased low.
SAFETY_FACTOR = 1.5
_ASSUMED_PROMPT_BYTES = 8192  # For estimating a reservation before any prompt is rendered.
_SIMULATION_STEPS_PER_PROBLEM = 32


class _AnswerCost(NamedTuple):
    """The expected cost of one answer."""

    total_usd: float
    evaluation_usd: float  # The part that the stages after generation spend.


def estimate_concurrency(prepared: PreparedExperiment) -> int:
    """Return the typical number of concurrent calls in one trajectory of `prepared`."""
    experiment = prepared.experiment
    if experiment.stop and experiment.states == 1:  # Later waves often consist of one sample.
        return 1
    # In a sequential method, about half of the slots are waiting for their parents.
    return experiment.population if experiment.states == 1 else (experiment.population + 1) // 2


def compute_mean_reservation(job: Job, costs: CostController | None = None) -> float:
    """Return the unspent USD that one call in flight needs, averaged over the generation models of `job`.

    Without the `costs` of a running client, only what the job says about each provider is used. A server
    that neither its URL nor its `dialect` identifies then counts as unlisted.
    """
    amounts = []
    for name in job.get_generation_models():
        model = job.models[name]
        endpoint = job.endpoints[model.endpoint]
        dialect = select_dialect(model.endpoint, endpoint, next(iter(endpoint.urls), ""))
        if costs:
            usd = costs.compute_worst_case(name, _ASSUMED_PROMPT_BYTES)
        else:
            bound = widen_bound(dialect.get_cost_bound(model, None), model)
            usd = bound.compute_usd(model, _ASSUMED_PROMPT_BYTES + TEMPLATE_TOKENS)
        amounts.append(usd if dialect.supports_cost_lookup else usd / AT_RISK_FRACTION)
    return sum(amounts) / len(amounts)


def estimate_unconstrained_budget(
    job: Job,
    work_usd: float,
    concurrency: int,
    committed_usd: float = 0.0,
    costs: CostController | None = None,
) -> float:
    """Return a budget that would not slow the work down, rounded up to two significant digits.

    The work costs `work_usd` and could run `concurrency` calls at once. The budget covers `committed_usd`,
    the work, and the larger of two margins: `SAFETY_FACTOR` on the work in progress, or the reservations of
    the calls in flight.
    """
    endpoints = {job.models[name].endpoint for name in job.get_generation_models()}
    in_flight = min(concurrency, sum(job.endpoints[name].max_concurrency for name in endpoints))
    # The work in progress: enough to fill the endpoints twice, or all of it.
    running_usd = work_usd * min(1.0, 2 * in_flight / max(1, concurrency))
    margin_usd = max((SAFETY_FACTOR - 1) * running_usd, in_flight * compute_mean_reservation(job, costs))
    budget_usd = committed_usd + work_usd + margin_usd
    rounding_unit = 10.0 ** (math.floor(math.log10(budget_usd or 1)) - 1)
    return round(math.ceil(budget_usd / rounding_unit) * rounding_unit, 12)


def estimate_duration_with_budget(
    budget_usd: float,
    *,
    total_usd: float,
    problem_count: int,
    total_call_seconds: float,
    chain_seconds: float,
    capacity: float,
    reservation_usd: float,
) -> float:
    """Simulate admission for `problem_count` identical problems, and return the duration in seconds.

    Together the problems cost `total_usd`, which `budget_usd` must cover, and take `total_call_seconds`. One
    problem alone takes `chain_seconds`. The servers run `capacity` calls, each reserving `reservation_usd`.
    """
    problem_usd = total_usd / problem_count
    calls_per_problem = total_call_seconds / problem_count / chain_seconds
    step_fraction = 1 / _SIMULATION_STEPS_PER_PROBLEM
    # Problems that were admitted together: the fraction of their work that remains, and their number.
    cohorts: list[tuple[float, int]] = []
    seconds, waiting_count = 0.0, problem_count
    while waiting_count or cohorts:
        outstanding_usd = problem_usd * sum(fraction * count for fraction, count in cohorts)
        remaining_usd = budget_usd - total_usd + problem_usd * waiting_count + outstanding_usd
        affordable_count = (remaining_usd / SAFETY_FACTOR - outstanding_usd) / problem_usd
        min_count = 0 if cohorts else 1  # If nothing is running, a problem is admitted regardless.
        if admitted_count := int(max(min_count, min(waiting_count, affordable_count))):
            cohorts.append((1.0, admitted_count))
            waiting_count -= admitted_count
        ready_calls = calls_per_problem * sum(count for _, count in cohorts)
        reservable_calls = max(1.0, remaining_usd / reservation_usd) if reservation_usd else ready_calls
        seconds += chain_seconds * ready_calls / min(ready_calls, capacity, reservable_calls) * step_fraction
        cohorts = [
            (fraction - step_fraction, count) for fraction, count in cohorts if fraction > step_fraction
        ]
    return seconds


class AdmissionController:
    """Admits problems in order, each with all of its trajectories, while the budget can finish them."""

    def __init__(
        self,
        job: Job,
        client: Client,
        experiments: Sequence[PreparedExperiment],
        problem_groups: Sequence[Sequence[PendingTrajectory]],
        stored_answer_count: int,
    ) -> None:
        self._job, self._client = job, client
        budget, totals = client.budget, client.totals
        self._experiments, self._problem_groups = experiments, problem_groups
        self._stored_answer_count = stored_answer_count
        problems = [group[0].problem for group in problem_groups]
        self._mean_question_length = sum(len(problem.question) for problem in problems) / len(problems)
        # The fraction of answers that need a model call to be graded.
        distinct_fraction = 1.0  # Until the judge has run, assume that every answer needs it.
        if (judged_count := totals.sum_usage(stage="grade").call_count) and stored_answer_count:
            distinct_fraction = min(1.0, max(DISTINCT_ANSWER_FRACTION, judged_count / stored_answer_count))
        problem_counts = Counter(problem.benchmark for problem in problems)
        self._estimator = UsageEstimator(
            job, totals, problem_counts, max_tokens_fraction=1.0, distinct_fraction=distinct_fraction
        )
        # The answers that were missing at the start: of admitted problems, and of all problems.
        self._admitted_answers: Counter[PreparedExperiment] = Counter()
        trajectories = list(chain.from_iterable(problem_groups))
        self._missing_answers = _count_missing_answers(trajectories)
        self._concurrency = sum(estimate_concurrency(pending.prepared) for pending in trajectories)
        self.unconstrained_budget_usd: float | None = None  # None until every model has been measured.
        self.admitted_count = len(problem_groups) if budget.limit_usd is None else 0

    def admit_problems(self, generated: Counter[PreparedExperiment], is_busy: bool, hold: BudgetHold) -> None:
        """Admit the problems that are now affordable, and set `hold` to what the later stages will need.

        `generated` counts the answers of this session. `is_busy` is whether admitted work is unfinished.
        """
        budget = self._client.budget
        if budget.limit_usd is None:
            return
        costs = {prepared: self._estimate_answer_cost(prepared) for prepared in self._experiments}
        hold.usd = self._estimate_evaluation_cost(costs, generated)

        def estimate_cost(answer_counts: Counter[PreparedExperiment]) -> float:
            return sum(count * costs[prepared].total_usd for prepared, count in answer_counts.items())

        if all(map(self._is_measured, self._missing_answers)):
            self.unconstrained_budget_usd = estimate_unconstrained_budget(
                self._job,
                work_usd=estimate_cost(self._missing_answers - generated),
                concurrency=self._concurrency,
                committed_usd=budget.limit_usd - budget.remaining_usd + hold.usd,
                costs=self._client.costs,
            )

        # The cost, through all stages, of the answers that are admitted but not generated yet.
        outstanding_usd = estimate_cost(self._admitted_answers - generated) if is_busy else 0.0
        reservation_usd = self._estimate_max_reservation(self._job.get_generation_models())
        while self.admitted_count < len(self._problem_groups) and not budget.refusal_count:
            answer_counts = _count_missing_answers(self._problem_groups[self.admitted_count])
            outstanding_usd += estimate_cost(answer_counts)
            required_usd = outstanding_usd
            if is_busy:  # With these margins, the budget runs out during at most one problem.
                required_usd = max(outstanding_usd * SAFETY_FACTOR, outstanding_usd + reservation_usd)
            # The estimate for an unmeasured model is only an upper bound, so the first problem always runs.
            needs_measurement = not self.admitted_count and not all(map(self._is_measured, answer_counts))
            if not needs_measurement and required_usd > budget.remaining_usd - hold.usd:
                break
            self._admitted_answers.update(answer_counts)
            self.admitted_count += 1
            is_busy = True

    def release_answers(self, prepared: PreparedExperiment, answer_count: int) -> None:
        """Stop budgeting for `answer_count` answers of a trajectory that ended early."""
        self._admitted_answers[prepared] -= answer_count
        self._missing_answers[prepared] -= answer_count

    def _estimate_evaluation_cost(
        self, costs: dict[PreparedExperiment, _AnswerCost], generated: Counter[PreparedExperiment]
    ) -> float:
        """Return the USD that the later stages still need for the stored and the `generated` answers."""
        spent_usd = sum(
            self._client.totals.sum_usage(stage=stage).usd for stage in ("grade", "summarize", "embed")
        )
        mean_usd = sum(cost.evaluation_usd for cost in costs.values()) / len(costs)
        stored_usd = max(0.0, self._stored_answer_count * mean_usd - spent_usd)
        generated_usd = sum(count * costs[prepared].evaluation_usd for prepared, count in generated.items())
        # The last call of the run must be able to make its reservation, which exceeds its cost.
        return stored_usd + generated_usd + self._estimate_max_reservation(self._job.get_evaluation_models())

    def _estimate_max_reservation(self, models: Iterable[str]) -> float:
        amounts = (self._client.costs.compute_worst_case(name, _ASSUMED_PROMPT_BYTES) for name in models)
        return max(amounts, default=0.0)

    def _is_measured(self, prepared: PreparedExperiment) -> bool:
        """Return whether every model that `prepared` can draw has completed a generation call."""
        models = (model for model, share in prepared.mixer.compute_shares().items() if share)
        return all(
            self._client.totals.sum_usage(stage="generate", model=model).call_count for model in models
        )

    def _estimate_answer_cost(self, prepared: PreparedExperiment) -> _AnswerCost:
        total_usd = evaluation_usd = 0.0
        for estimate in self._estimator.estimate_trajectory(prepared, self._mean_question_length):
            usd = estimate.calls * (estimate.usd or 0.0) / prepared.experiment.answer_count
            total_usd += usd
            if estimate.stage != "generate":
                evaluation_usd += usd
        return _AnswerCost(total_usd, evaluation_usd)


def _count_missing_answers(trajectories: Iterable[PendingTrajectory]) -> Counter[PreparedExperiment]:
    counts: Counter[PreparedExperiment] = Counter()
    for pending in trajectories:
        counts[pending.prepared] += pending.missing_count
    return counts
