"""The dry run, which executes a method against a mock model.

It records the calls that an answer takes, and finds errors in prompts and custom code before any spending.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from tts_async import plugins
from tts_async.config.job import Job
from tts_async.config.prompts import Prompts
from tts_async.datasets.exposed_columns import MISSING_COLUMN_MESSAGE
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError, TtsError
from tts_async.messages import Message
from tts_async.methods.method import Reply
from tts_async.models.client.call import Request, apply_model_prompts
from tts_async.models.types import RequestAborted
from tts_async.pipeline.generation.chat import Chat
from tts_async.pipeline.generation.experiment import CallProfile, PreparedExperiment
from tts_async.pipeline.generation.trajectory import NullBackend, Trajectory
from tts_async.pipeline.generation.turn import MethodTurn
from tts_async.pipeline.grading.final_answer_extractor import FinalAnswerExtractor, open_extractor
from tts_async.utils.tasks import open_task_group

# Placeholder texts. Counting them in a prompt shows how often it includes a reply, question or thinking.
_REPLY_MARKER = "<reply>"
_QUESTION_MARKER = "<question>"
_THINKING_MARKER = "<thought>"
# A method may loop until it gets a reply that the mock model never gives.
_MAX_CALLS_PER_TURN = 100
# A method may grow its prompts, or rely on `turn.end`, in ways that mock replies never limit.
_MAX_PROMPT_CHARACTERS = 1 << 20
_MAX_STATES = 1000
_SIZE_FIELDS = ("character_count", "question_count", "reply_count", "thinking_count")


class _Crash(NamedTuple):
    """An exception that a method raised, which the mock replies alone may have caused."""

    message: str
    is_in_method: bool  # If false, the method returned, so it made all its calls.


async def prepare_experiments(
    job: Job, prompts: Prompts, problems: Mapping[str, Sequence[Problem]] = {}, *, has_store: bool = True
) -> tuple[Job, list[PreparedExperiment]]:
    """Dry-run each experiment of `job`. `PreparedExperiment` explains `has_store`.

    Returns a copy of `job` that lists the models passed to `turn.using`, and the prepared experiments.
    """
    experiments = [
        PreparedExperiment(job, experiment, prompts, has_store=has_store) for experiment in job.experiments
    ]
    mock_problems = {name: _build_mock_problem(job, name, problems.get(name, ())) for name in job.benchmarks}
    first_by_method: dict[object, PreparedExperiment] = {}
    async with open_extractor(on_failure=None) as extractor:
        for prepared in experiments:
            experiment = prepared.experiment
            method = experiment.method, experiment.variant, experiment.name, experiment.states
            first = first_by_method.setdefault(method, prepared)
            await _profile_experiment(prepared, first, mock_problems[experiment.benchmark], extractor)
    updated = tuple(
        prepared.experiment.model_copy(
            update={"uses": tuple(prepared.named_models), "uses_feedback": prepared.uses_feedback}
        )
        for prepared in experiments
    )
    return job.model_copy(update={"experiments": updated}), experiments


async def render_first_request(
    prepared: PreparedExperiment, problem: Problem
) -> dict[str, Sequence[Message]]:
    """Return the messages of the first request for `problem`, for each model that could receive it.

    The result is empty if the request follows a `turn.once` step, because a dry run does not execute those.
    """
    backend = _FirstRequestBackend(prepared)
    async with open_extractor(on_failure=None) as extractor:
        await backend.run_trajectory(problem, 1, extractor)
    return backend.messages_by_model


def _build_mock_problem(job: Job, benchmark: str, problems: Sequence[Problem]) -> Problem:
    """Return the first of the `problems` of `benchmark`, with a placeholder as its question.

    For custom methods, it has every column that any problem has, with the first value that occurs.
    """
    columns = {}
    if any(plugins.is_custom(item.method) for item in job.experiments if item.benchmark == benchmark):
        columns = {key: value for problem in reversed(problems) for key, value in problem.columns.items()}
    first_problem = problems[0] if problems else Problem(benchmark, "", "")
    return replace(first_problem, question=_QUESTION_MARKER, columns=columns)


async def _profile_experiment(
    prepared: PreparedExperiment, first: PreparedExperiment, problem: Problem, extractor: FinalAnswerExtractor
) -> None:
    """Set the call profiles of `prepared`. Raise InputError if its method or prompts have an error.

    The profiles assume that replies disagree, since agreement is what lets a method skip calls. `first` is
    the job's first experiment with the same method and sizes. Only that one runs every state.
    """
    experiment = prepared.experiment
    is_custom = plugins.is_custom(experiment.method)
    max_states = 2  # A built-in method repeats its second state.
    if is_custom:  # A custom one may first use a prompt or model in any state.
        max_states = _MAX_STATES if prepared is first else 3
    state_count = min(experiment.states, max_states)

    async def run_mock(**options: bool) -> _MockBackend:
        backend = _MockBackend(prepared, **options)
        await backend.run_trajectory(problem, state_count, extractor)
        return backend

    disagreeing = await run_mock()
    agreeing = await run_mock(replies_agree=True) if is_custom and not disagreeing.error else disagreeing
    if agreeing.error:
        raise agreeing.error
    if disagreeing.crashes and not (await run_mock(has_logprobs=True)).crashes:
        advice = "The method needs logprobs. Set logprobs = true for its models."
        raise InputError(f"{disagreeing.crashes[0].message}\n{advice}")
    start_calls = _average_calls([calls for (step, _), calls in disagreeing.calls.items() if step == 1])
    later_turns = [calls for (step, _), calls in disagreeing.calls.items() if step != 1]
    advance_calls: Sequence[CallProfile] = _average_calls(later_turns) if later_turns else start_calls
    if is_custom and prepared is not first and state_count < experiment.states:
        advance_calls = first.advance_calls
        prepared.named_models |= first.named_models
        prepared.uses_feedback |= first.uses_feedback
    prepared.set_call_profiles(
        start_calls,
        advance_calls,
        are_variable=disagreeing.summarize_calls() != agreeing.summarize_calls(),
        unknown_cause=disagreeing.explain_unknown_calls(),
    )


def _average_calls(turns: Sequence[Sequence[CallProfile]]) -> list[CallProfile]:
    """Return each distinct call of `turns`, with its mean size and the fraction of turns that make it."""
    # A group has the calls of one kind at one position, such as each turn's second critique.
    groups: dict[tuple[object, int], list[CallProfile]] = {}
    for calls in turns:
        counts = Counter[object]()
        for call in calls:
            kind = call.role, call.model, call.max_tokens
            counts[kind] += 1
            groups.setdefault((kind, counts[kind]), []).append(call)
    profiles = []
    for calls in groups.values():
        sizes: dict[str, Any] = {
            name: sum(getattr(call, name) for call in calls) / len(calls) for name in _SIZE_FIELDS
        }
        profiles.append(replace(calls[0], frequency=len(calls) / len(turns), **sizes))
    return profiles


def _is_misuse(error: BaseException) -> bool:
    """Return whether `error` comes from a wrong type or attribute, other than a None from a failed parse."""
    if isinstance(error, AttributeError):
        return error.obj is not None
    # Python's TypeError has no attribute for its operand, so only its message shows that the operand is None.
    return isinstance(error, TypeError) and "NoneType" not in str(error)


class _MockResult(float):
    """A placeholder for the result of `turn.once`, which supports most operations without raising."""

    is_iterated = False

    def __getattr__(self, _: str) -> Self:
        return self

    def __call__(self, *_: object, **__: object) -> Self:
        return self

    __getitem__ = __call__

    def __iter__(self) -> Iterator[Self]:
        self.is_iterated = True
        return iter(())


class _MockTrajectory(Trajectory):
    """A trajectory that replaces the answer of a turn that crashed, so that the later states still run."""

    backend: _MockBackend

    def _handle_crash(self, turn: MethodTurn, error: BaseException) -> tuple[Reply, int]:
        self.backend.record_crash(error)
        return Reply(_REPLY_MARKER, _THINKING_MARKER, drawn=self.prepared.mixer.models[0], call_key=1), 0


class _MockBackend(NullBackend):
    """The backend of a dry run. It profiles each call, skips `turn.once` steps, and stores nothing."""

    def __init__(
        self, prepared: PreparedExperiment, *, replies_agree: bool = False, has_logprobs: bool = False
    ) -> None:
        self._prepared = prepared
        self._replies_agree = replies_agree
        self._has_logprobs = has_logprobs
        self.calls: dict[tuple[object, object], list[CallProfile]] = {}  # By step and slot.
        self.error: TtsError | None = None  # An error that must stop the job.
        self.crashes: list[_Crash] = []
        self._step_results: list[_MockResult] = []
        self._has_real_columns = self._has_endless_turn = False
        self._tool_round_limit = 0

    async def run_trajectory(
        self, problem: Problem, state_count: int, extractor: FinalAnswerExtractor
    ) -> None:
        self._has_real_columns = bool(problem.id)
        async with open_task_group() as tasks:
            _MockTrajectory(self._prepared, problem, 0, self, extractor, states=state_count).start(tasks)

    def summarize_calls(self) -> dict[tuple[object, object], list[tuple[str, str | None]]]:
        """Return the role and model of each call, by step and slot."""
        return {
            position: [(call.role, call.model) for call in calls] for position, calls in self.calls.items()
        }

    async def send_request(self, request: Request) -> Reply:
        """Add a profile of `request` to `calls`, and return a mock reply with a boxed final answer."""
        model = self._prepared.models[request.model].model_copy(update=request.settings)
        prompt = "".join(message.content for message in apply_model_prompts(model, request.messages()))
        if request.tools:
            prompt += str(request.tools)
            self._tool_round_limit = max(self._tool_round_limit, model.max_tool_rounds)
        calls = self.calls.setdefault((request.position["step"], request.position["slot"]), [])
        if len(calls) == _MAX_CALLS_PER_TURN or len(prompt) > _MAX_PROMPT_CHARACTERS:
            self._has_endless_turn = True
            raise RequestAborted
        calls.append(
            CallProfile(
                role=request.role,
                model=request.model if request.is_model_explicit else None,
                character_count=len(prompt),
                question_count=prompt.count(_QUESTION_MARKER),
                reply_count=prompt.count(_REPLY_MARKER),
                max_tokens=model.max_tokens if "max_tokens" in request.settings else None,
                thinking_count=prompt.count(_THINKING_MARKER),
            )
        )
        if model.reward_route:
            return Reply(str(1 if self._replies_agree else request.key % 1000 / 1000), drawn=request.model)
        final = 1 if self._replies_agree else 1000 + request.key % 9000
        return Reply(
            f"{_REPLY_MARKER} The answer is \\boxed{{{final}}}.",
            thinking=_THINKING_MARKER,
            drawn=request.model,
            call_key=request.key,
            logprobs=[-0.1] if self._has_logprobs or model.logprobs else None,
        )

    async def load_chat(self, call_key: int) -> Chat:
        return Chat(lambda: [Message("user", _QUESTION_MARKER)])

    async def run_step(self, function: Callable[..., Any], arguments: Sequence[object]) -> tuple[Any, None]:
        self._step_results.append(_MockResult())
        return self._step_results[-1], None

    def store_row(self, table: str, row: Mapping[str, object]) -> None:
        if table == "answers":  # An answer that took no calls counts towards the mean.
            self.calls.setdefault((row["step"], row["slot"]), [])

    def record_crash(self, error: BaseException) -> None:
        """Remember that the method raised `error`. Stop the job if real replies would cause it too."""
        method = self._prepared.experiment.method
        message = plugins.describe_exception(error, method)
        # A `_MockResult`, or the answer that replaced a crash, can cause a type error in correct code.
        has_placeholders = self._step_results or self.crashes
        if (
            isinstance(error, NameError | ImportError)
            or (_is_misuse(error) and not has_placeholders)
            or (self._has_real_columns and MISSING_COLUMN_MESSAGE in message)
        ):
            self.stop_run(InputError(f"{message}\nCorrect the method and run again."))
        module_names = (
            frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        is_in_method = any(name.partition(".")[0] != "tts_async" for name in module_names)
        self.crashes.append(_Crash(message, is_in_method))

    def explain_unknown_calls(self) -> str | None:
        """Return why the method may make calls that were not observed, or None if there is no such sign."""
        name = self._prepared.experiment.method_name
        if any(result.is_iterated for result in self._step_results):
            return f"{name} loops over a result of turn.once, which a dry run does not compute."
        if crash := next((crash for crash in self.crashes if crash.is_in_method), None):
            source = "replies and results of turn.once" if self._step_results else "replies"
            return f"{name} needs real {source}, so a dry run misses its calls after {crash.message}"
        if self._has_endless_turn:
            return f"{name} exceeded a dry run's limit of {_MAX_CALLS_PER_TURN} calls or its prompt size."
        if self._tool_round_limit:
            return f"{name} offers tools, so each call may take {self._tool_round_limit} more requests."
        return None

    def stop_run(self, error: TtsError) -> None:
        self.error = self.error or error


class _FirstRequestBackend(_MockBackend):
    """A backend that captures the first request of the first answer, and aborts every request."""

    def __init__(self, prepared: PreparedExperiment) -> None:
        super().__init__(prepared)
        self.messages_by_model: dict[str, Sequence[Message]] = {}

    async def send_request(self, request: Request) -> Reply:
        if not (self.messages_by_model or self._step_results or request.position["slot"]):
            for name in [request.model] if request.is_model_explicit else self._prepared.mixer.models:
                model = self._prepared.models[name].model_copy(update=request.settings)
                self.messages_by_model[name] = apply_model_prompts(model, request.messages())
        raise RequestAborted
