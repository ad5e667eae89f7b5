"""Estimates of tokens, time and cost: from a run's measurements if there are any, else from `max_tokens`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tts_async.config.job import Job, get_base_setting
from tts_async.models.client.usage_totals import UsageSums, UsageTotals
from tts_async.pipeline.generation.experiment import PreparedExperiment

CHARACTERS_PER_TOKEN = 3.5
TOKENS_PER_SECOND = 50.0  # The assumed output speed of one call, until it is measured.
# The length of a verdict or summary, until it is measured.
SHORT_REPLY_TOKENS = 500
# The approximate lengths of the prompts without their placeholders, and of a final answer.
_EXTRACTOR_TEMPLATE_TOKENS = 200
_JUDGE_TEMPLATE_TOKENS = 300
_SUMMARY_TEMPLATE_TOKENS = 60
_FINAL_ANSWER_TOKENS = 30
_EMBEDDING_TOKENS_PER_SECOND = 1000  # Per call in flight. Not measured.
# The assumed fraction of answers that need a model call to be graded: those with a new final answer (for a
# judge), or with none that the rules can extract (for an extractor).
DISTINCT_ANSWER_FRACTION = 0.25
LOCAL_EMBEDDER_LABEL = "(this machine)"  # Used as the model name of the local embedder.
LOCAL_CHARACTERS_PER_SECOND = {"minilm": 75_000, "words": 3_500_000}  # On one core.


@dataclass(frozen=True)
class CallEstimate:
    """The expected number of `calls` of one kind. The tokens, `seconds` and `usd` are per call."""

    stage: str
    model: str
    calls: float
    input_tokens: float
    output_tokens: float
    seconds: float
    usd: float | None
    measured: bool


class _ReplyLength(NamedTuple):
    total_tokens: float
    text_tokens: float  # Without the thinking.


class UsageEstimator:
    """Estimates the calls, tokens, time and cost of a job's trajectories in all stages.

    `problem_counts` is by benchmark. Until a model is measured, its replies are assumed to use
    `max_tokens_fraction` of its `max_tokens`.
    """

    def __init__(
        self,
        job: Job,
        totals: UsageTotals,
        problem_counts: Mapping[str, int],
        max_tokens_fraction: float,
        distinct_fraction: float = DISTINCT_ANSWER_FRACTION,
    ) -> None:
        self._job, self._totals, self._problem_counts = job, totals, problem_counts
        self._max_tokens_fraction, self._distinct_fraction = max_tokens_fraction, distinct_fraction
        self._control_labels = {
            control.label for experiment in job.experiments if (control := job.find_control(experiment))
        }

    def estimate_trajectory(
        self, prepared: PreparedExperiment, question_characters: float
    ) -> Iterator[CallEstimate]:
        """Yield the estimates for one trajectory of `prepared`, in stage order."""
        experiment = prepared.experiment
        shares = prepared.mixer.compute_shares()
        question_tokens = question_characters / CHARACTERS_PER_TOKEN
        lengths = [(share, self._estimate_reply_length(model)) for model, share in shares.items()]
        reply_tokens = sum(share * length.text_tokens for share, length in lengths)
        thinking_tokens = sum(share * length.total_tokens for share, length in lengths) - reply_tokens
        state_counts = [(call, 1) for call in prepared.start_calls]
        if prepared.advance_count:
            state_counts += [(call, prepared.advance_count) for call in prepared.advance_calls]
        for call, state_count in state_counts:
            input_tokens = (
                call.character_count / CHARACTERS_PER_TOKEN
                + call.question_count * question_tokens
                + call.reply_count * reply_tokens
                + call.thinking_count * thinking_tokens
            )
            for model, share in prepared.compute_model_shares(call).items():
                output_tokens = self._estimate_reply_length(model).total_tokens
                if call.max_tokens:
                    output_tokens = call.max_tokens * self._max_tokens_fraction
                call_count = state_count * experiment.population * share
                yield self._estimate_calls(
                    "generate", model, call.role, call_count, input_tokens, output_tokens
                )
        yield from self._estimate_grading(prepared, question_tokens, reply_tokens)
        yield from self._estimate_embedding(prepared, question_tokens, reply_tokens)

    def _estimate_grading(
        self, prepared: PreparedExperiment, question_tokens: float, reply_tokens: float
    ) -> Iterator[CallEstimate]:
        """Yield the expected calls of the extractor, the judge and the audit judge for one trajectory."""
        job, experiment = self._job, prepared.experiment
        benchmark = job.benchmarks[experiment.benchmark]
        answer_count = float(experiment.answer_count)
        distinct_count = answer_count * self._distinct_fraction
        if benchmark.extractor:
            input_tokens = _EXTRACTOR_TEMPLATE_TOKENS + question_tokens + reply_tokens
            yield self._estimate_short_calls("grade", benchmark.extractor, distinct_count, input_tokens)
        if not (benchmark.judge and any(job.get_judges(experiment.benchmark))):
            return
        call_count, answer_tokens = distinct_count, float(_FINAL_ANSWER_TOKENS)
        if benchmark.judge_sees == "whole_reply":
            call_count, answer_tokens = answer_count, reply_tokens
        input_tokens = _JUDGE_TEMPLATE_TOKENS + question_tokens + answer_tokens
        yield self._estimate_short_calls("grade", benchmark.judge, call_count, input_tokens)
        if benchmark.audit_judge:
            sampled_count = answer_count * benchmark.audit_sample / self._count_answers(experiment.benchmark)
            # The audit judge also rejudges a trajectory's only correct verdict. Assume one such call.
            rejudged_count = 1 if answer_count > 1 else 0
            audit_count = min(call_count, sampled_count + rejudged_count)
            yield self._estimate_short_calls("grade", benchmark.audit_judge, audit_count, input_tokens)

    def _count_answers(self, benchmark: str) -> int:
        """Return the number of answers that all experiments on `benchmark` generate together."""
        experiments = (item for item in self._job.experiments if item.benchmark == benchmark)
        answers_per_problem = sum(experiment.seeds * experiment.answer_count for experiment in experiments)
        return max(1, self._problem_counts[benchmark]) * answers_per_problem

    def _estimate_embedding(
        self, prepared: PreparedExperiment, question_tokens: float, reply_tokens: float
    ) -> Iterator[CallEstimate]:
        """Yield the expected calls of the summarizer and the embedder for one trajectory."""
        experiment, analysis = prepared.experiment, self._job.analysis
        if analysis.group_by != "embedding" or not self._is_clustered(prepared):
            return
        text_count = float(experiment.answer_count)
        text_tokens = reply_tokens
        if analysis.summarizer:
            problem_count = max(1, self._problem_counts[experiment.benchmark])
            # The answers to `stability_problems` problems are summarized and embedded twice.
            text_count *= 1 + min(1.0, analysis.stability_problems / problem_count)
            input_tokens = _SUMMARY_TEMPLATE_TOKENS + question_tokens + reply_tokens
            summaries = self._estimate_short_calls("summarize", analysis.summarizer, text_count, input_tokens)
            yield summaries
            text_tokens = summaries.output_tokens
        # Each text counts as one call, although the embed stage sends them in batches.
        if analysis.embedder:
            model, price = analysis.embedder, self._job.models[analysis.embedder].usd_per_million
            usd = price.compute_cost(text_tokens, 0) if price else None
            seconds = text_tokens / _EMBEDDING_TOKENS_PER_SECOND
        else:
            model, usd = LOCAL_EMBEDDER_LABEL, 0.0
            characters_per_second = LOCAL_CHARACTERS_PER_SECOND[analysis.effective_local_embedder]
            seconds = text_tokens * CHARACTERS_PER_TOKEN / characters_per_second
        yield CallEstimate("embed", model, text_count, text_tokens, 0, seconds, usd, measured=False)

    def _is_clustered(self, prepared: PreparedExperiment) -> bool:
        """Return whether `prepared` is searched for attractors, or is the control of one that is."""
        return prepared.experiment.has_attractor_search or prepared.label in self._control_labels

    def _estimate_short_calls(
        self, stage: str, model: str, call_count: float, input_tokens: float
    ) -> CallEstimate:
        """Return an estimate for calls with a short reply, such as a verdict or a summary."""
        output_tokens = min(SHORT_REPLY_TOKENS, self._job.models[model].max_tokens or 0)
        return self._estimate_calls(stage, model, None, call_count, input_tokens, output_tokens)

    def _estimate_calls(
        self,
        stage: str,
        model: str,
        role: str | None,
        call_count: float,
        input_tokens: float,
        output_tokens: float,
    ) -> CallEstimate:
        """Return an estimate in which measurements, if any, replace `input_tokens` and `output_tokens`."""
        price = self._job.models[model].usd_per_million
        model_usage = self._get_usage(stage, model)
        usage = self._totals.sum_usage(stage=stage, model=model, role=role) if role else model_usage
        if usage.input_tokens:
            input_tokens = usage.input_tokens / usage.call_count
            output_tokens = usage.output_tokens / usage.call_count
        is_measured = bool(model_usage.output_tokens)
        seconds_per_token = (
            model_usage.seconds / model_usage.output_tokens if is_measured else 1 / TOKENS_PER_SECOND
        )
        seconds = output_tokens * seconds_per_token
        usd = price.compute_cost(input_tokens, output_tokens) if price else None
        return CallEstimate(stage, model, call_count, input_tokens, output_tokens, seconds, usd, is_measured)

    def _get_usage(self, stage: str, model: str) -> UsageSums:
        """Return the measured usage of `model`, or else of the model that a sweep derived it from."""
        usage = self._totals.sum_usage(stage=stage, model=model)
        return (
            usage if usage.call_count else self._totals.sum_usage(stage=stage, model=get_base_setting(model))
        )

    def _estimate_reply_length(self, model: str) -> _ReplyLength:
        """Return the measured mean length of a reply of `model`, or else the assumed one."""
        usage = self._get_usage("generate", model)
        if usage.output_tokens:
            return _ReplyLength(
                usage.output_tokens / usage.call_count, usage.visible_tokens / usage.call_count
            )
        settings = self._job.models[model]
        total_tokens = (settings.max_tokens or 0) * self._max_tokens_fraction
        # With a `reasoning_effort`, three quarters of the tokens are assumed to be thinking.
        text_fraction = 1 if settings.reasoning_effort in (None, "none") else 0.25
        return _ReplyLength(total_tokens, total_tokens * text_fraction)
