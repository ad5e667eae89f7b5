"""An experiment that is ready to run: its method, prompts and mix, and the calls that each answer takes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError

from tts_async import plugins
from tts_async.config.endpoint import Model
from tts_async.config.job import Experiment, Job
from tts_async.config.prompts import Prompts
from tts_async.config.validation import describe_validation_error, suggest_name
from tts_async.errors import InputError
from tts_async.methods.method import Method
from tts_async.methods.registry import build_method
from tts_async.pipeline.generation.mixer import Mixer
from tts_async.utils.redaction import find_secrets

# The keyword arguments of `turn.using`.
OVERRIDABLE_SETTINGS = {
    *("model", "temperature", "top_p", "max_tokens", "reasoning_effort", "extra_body"),
    *("logprobs", "system", "prompt_suffix", "tools", "max_tool_rounds", "prefill"),
}


@dataclass(frozen=True)
class CallProfile:
    """The model and prompt size of one call of a turn, as observed in the dry run."""

    role: str
    model: str | None  # None if the model is drawn from the mix.
    character_count: float
    question_count: float  # Occurrences of the question in the prompt.
    reply_count: float  # Occurrences of an earlier reply's text.
    max_tokens: int | None = None  # Overrides the model's setting.
    thinking_count: float = 0  # Occurrences of an earlier reply's thinking.
    frequency: float = 1.0  # The fraction of answers that make this call.


class PreparedExperiment:
    """The objects and measurements that all trajectories of an experiment share.

    The messages that produced an answer are kept in memory only once the method has used `turn.after`, since
    earlier ones can be read from the store. Without a store, set `has_store` to False.
    """

    def __init__(self, job: Job, experiment: Experiment, prompts: Prompts, *, has_store: bool = True) -> None:
        self.experiment = experiment
        self.label = experiment.label
        self.models = job.models
        self.method = build_method(experiment)
        self.mixer = Mixer(job, experiment)
        self.prompts = prompts.for_experiment(experiment.name)
        self.benchmark = job.benchmarks[experiment.benchmark]
        self.grader_name = self.benchmark.grader_name
        self.uses_feedback = False  # Whether the method has called `turn.evaluate_answer`.
        # Only a custom policy reads `Ancestor.score`.
        self.scores_ancestors = self.benchmark.has_feedback and self.mixer.has_custom_policy
        self.named_models: dict[str, None] = {}  # An ordered set of the models passed to `turn.using`.
        self.prefilled_models: set[str] = set()
        self.tool_models = {name for name, model in job.models.items() if model.tools}
        self._job = job
        self.advance_count = experiment.states - max(1, experiment.fork_step)  # States made by `advance`.
        self.keeps_chats = not has_store and plugins.is_custom(experiment.method)
        # A custom `extract` would block the event loop on a first `turn.final` that the dry run missed.
        self.uses_final = plugins.is_custom(experiment.method) and plugins.is_custom(self.grader_name)
        self._relative_latencies: Mapping[str, float] = {}
        self._mean_relative_latency = 1.0
        self.set_call_profiles([], [])

    @cached_property
    def source_method(self) -> Method:
        """The method of the experiment that this fork continues. It selects the copied states' outputs."""
        return build_method(
            next(item for item in self._job.experiments if item.label == self.experiment.source)
        )

    @cached_property
    def secrets(self) -> set[str]:
        """The credentials in the job, in its API key variables and in the method's code."""
        keys = (os.environ.get(endpoint.api_key_env or "") for endpoint in self._job.endpoints.values())
        secrets = self._job.find_secrets().union(find_secrets([{"api_key": key} for key in keys if key]))
        if plugins.is_custom(self.experiment.method):
            secrets |= plugins.find_secrets_in_file(plugins.get_file_path(self.experiment.method))
        return secrets

    def set_call_profiles(
        self,
        start_calls: Sequence[CallProfile],
        advance_calls: Sequence[CallProfile],
        *,
        are_variable: bool = False,
        unknown_cause: str | None = None,
    ) -> None:
        """Set the calls that one answer takes in the first state, and in each later state.

        `are_variable` is whether the calls depend on the replies. `unknown_cause` explains why an answer may
        take more calls than the dry run could observe.
        """
        self.has_variable_calls, self.unknown_calls_cause = are_variable, unknown_cause
        self.start_calls = () if self.experiment.fork else start_calls  # A fork reuses its source's.
        self.advance_calls = advance_calls
        self.calls_per_step = max(1, round(sum(call.frequency for call in advance_calls)))

    def count_sequential_calls(self) -> int:
        """Return the expected number of calls that the answers of one slot take, over all states."""
        later_calls = self.advance_count * sum(call.frequency for call in self.advance_calls)
        return round(sum(call.frequency for call in self.start_calls) + later_calls)

    def record_chat_continuation(self) -> None:
        """Record that the method uses `turn.after`, which continues the chat that produced an answer.

        From now on, each answer's chat messages are kept in memory for such calls.
        """
        self.keeps_chats = True

    def record_prefill(self, model: str, *, is_named: bool) -> None:
        """Record that `model` gets a prefill: the start of a reply, which it must continue.

        `is_named` is whether the method chose `model`. If it was drawn from the mix instead, any model of the
        mix may get a prefill.
        """
        is_drawn = not is_named and model in self.mixer.models
        self.prefilled_models.update(self.mixer.models if is_drawn else [model])

    def record_final_use(self) -> None:
        """Record that the method uses `turn.final`, so that final answers are extracted in advance."""
        self.uses_final = True

    def compute_model_shares(self, call: CallProfile) -> dict[str, float]:
        """Return the probability, for each model, that an answer sends `call` to it."""
        shares = {call.model: 1.0} if call.model else self.mixer.compute_shares()
        return {model: share * call.frequency for model, share in shares.items()}

    def estimate_call_counts(self, answer_count: int) -> dict[str, float]:
        """Return the expected number of calls, by model, for `answer_count` answers after the first state."""
        call_counts: dict[str, float] = {}
        for call in self.advance_calls:
            for model, share in self.compute_model_shares(call).items():
                call_counts[model] = call_counts.get(model, 0.0) + answer_count * share
        return call_counts

    def set_relative_latencies(self, latencies: Mapping[str, float]) -> None:
        """Set each model's measured latency, as a multiple of the mean latency of all calls."""
        self._relative_latencies = latencies
        self._mean_relative_latency = sum(
            share * latencies.get(model, 1.0) for model, share in self.mixer.compute_shares().items()
        )

    def estimate_remaining_time(self, step: int, call_index: int, model: str) -> int:
        """Return the expected duration of a call and its successors, in hundredths of the mean latency."""
        later_call_count = (self.experiment.states - step + 1) * self.calls_per_step - call_index - 1
        latency = self._relative_latencies.get(model, 1.0)
        return int(100 * (latency + later_call_count * self._mean_relative_latency))

    def validate_overrides(self, model: str | None, settings: Mapping[str, object]) -> dict[str, object]:
        """Validate the arguments of `turn.using` like those of a job file, and return the parsed `settings`.

        `model` is added to `named_models`.
        """
        if model is not None:
            if model not in self.models:
                hint = suggest_name(model, self.models)
                raise InputError(f"turn.using: {model!r} is not under [models]. {hint}")
            self.named_models[model] = None
            if self.models[model].max_tokens is None:
                raise InputError(f"turn.using: models.{model} needs max_tokens to generate text.")
            if self.models[model].reward_route:
                raise InputError(f"turn.using: {model} is a reward model. Pass it to turn.score_reply.")
        if unknown_names := settings.keys() - OVERRIDABLE_SETTINGS:
            name = min(unknown_names)
            raise InputError(
                f"turn.using: there is no setting {name}. {suggest_name(name, sorted(OVERRIDABLE_SETTINGS))}"
            )
        try:
            validated = Model.model_validate({"endpoint": "", "name": "", **settings})
        except ValidationError as error:
            location, message = describe_validation_error(error, Model)
            raise InputError(f"turn.using: {location[0]}: {message}") from None
        if "max_tokens" in settings and validated.max_tokens is None:
            raise InputError("turn.using: max_tokens must be a number, because every call needs a limit.")
        return {name: getattr(validated, name) for name in settings}
