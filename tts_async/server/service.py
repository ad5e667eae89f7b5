"""The service behind the HTTP routes: its models, its budget and request admission."""

import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyio.abc import TaskGroup

from tts_async.config.endpoint import Model
from tts_async.config.extras import get_features, require_features
from tts_async.config.job import Job, get_base_setting
from tts_async.config.loader import find_model_errors
from tts_async.config.validation import suggest_name
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError, TtsError
from tts_async.models.client.budget import RowSink, discard_row
from tts_async.models.client.client import Client, create_client
from tts_async.models.client.usage_totals import UsageTotals
from tts_async.models.transport import raise_open_file_limit
from tts_async.models.types import EventCallback
from tts_async.pipeline.generation.dry_run import prepare_experiments
from tts_async.pipeline.grading.final_answer_extractor import FinalAnswerExtractor, open_extractor
from tts_async.server.fair_queueing import FairQueueing
from tts_async.server.log import ServerLog
from tts_async.server.models import ServedModel, build_served_models
from tts_async.server.protocol import ApiError, ChatRequest, make_unsupported_error
from tts_async.server.request_handler import RequestHandler, ServerContext, make_shutdown_error
from tts_async.server.request_store import RequestStore, open_request_store
from tts_async.server.spend_file import SpendFile, open_spend_file
from tts_async.session.inputs import read_inputs
from tts_async.session.session import SHUTDOWN_GRACE_SECONDS, ClientFactory
from tts_async.utils.tasks import open_task_group

# The limit on the sum of the open requests' populations. Each answer in progress is a task, and this many
# tasks use nearly a gigabyte.
MAX_OPEN_ANSWERS = 1 << 16
_RETAINED_FAILURES = 1000


@dataclass(frozen=True)
class ServerSettings:
    """The options of `serve`, other than the job and the address."""

    output_directory: Path
    budget_usd: float | None = None  # Overrides the job's budget.
    request_budget_usd: float | None = None
    deadline_seconds: float | None = None
    max_requests: int = 1024
    store: bool = False

    def __post_init__(self) -> None:
        for option, usd in ("--budget", self.budget_usd), ("--request-budget", self.request_budget_usd):
            if usd is not None and not 0 <= usd < math.inf:
                raise InputError(f"{option} must be a finite amount in USD, 0 or more.")
        if self.deadline_seconds is not None and not self.deadline_seconds > 0:
            raise InputError("--deadline must be a number of seconds greater than 0.")


class Service:
    """A job's experiments, which answer requests through one shared client."""

    def __init__(
        self,
        models: Mapping[str, ServedModel],
        settings: ServerSettings,
        client: Client,
        extractor: FinalAnswerExtractor,
        store: RequestStore | None,
        log: ServerLog,
    ) -> None:
        self.models = models
        self.settings = settings
        self.log = log
        self._store = store
        sink = store.store_row if store else discard_row
        self._context = ServerContext(
            client,
            sink,
            stores_calls=bool(store),
            extractor=extractor,
            fair_queue=FairQueueing(),
            log=log.write_throttled,
        )
        self._max_requests = raise_open_file_limit(settings.max_requests)
        self._handlers: set[RequestHandler] = set()
        self._open_answer_count = self._request_count = 0

    async def warm_up(self) -> None:
        """Start the grader processes, so that the first request does not wait for them."""
        for grader in {model.prepared.grader_name for model in self.models.values()}:
            await self._context.extractor.start_workers(grader)

    def stop(self) -> None:
        """Stop sending calls. Open requests use the responses that arrive within the grace period."""
        self._context.client.stop()
        for handler in self._handlers:
            handler.shorten_deadline(SHUTDOWN_GRACE_SECONDS, "shutdown")
        if self._handlers:
            self.log.write(f"Stopping within {SHUTDOWN_GRACE_SECONDS} s. Press Ctrl-C again to exit now.")

    def get_status(self) -> dict[str, Any]:
        budget = self._context.client.budget
        is_priced = budget.spent_usd or any(model.is_priced for model in self.models.values())
        return {
            "open_requests": len(self._handlers),
            "requests": self._request_count,
            "usd": budget.spent_usd if is_priced else None,
            "unconfirmed_usd": budget.unconfirmed_usd if is_priced else None,
            "budget_usd": budget.limit_usd,
        }

    def get_model(self, name: str) -> ServedModel:
        if name not in self.models:
            message = f"There is no model {name[:100]!r}. {suggest_name(name[:100], self.models)}"
            raise ApiError(404, "model_not_found", message, "model")
        return self.models[name]

    def require_running(self) -> None:
        if self._context.client.stopped:
            raise make_shutdown_error()

    def require_capacity(self, answer_count: int = 0) -> None:
        """Raise ApiError unless the server can accept a request with `answer_count` concurrent answers."""
        self.require_running()
        open_count = len(self._handlers)
        if open_count >= self._max_requests or self._open_answer_count + answer_count > MAX_OPEN_ANSWERS:
            self.log.write_throttled(
                "overloaded", f"Rejecting new requests: {open_count:,} are already open."
            )
            raise ApiError(
                429, "rate_limit_exceeded", "The server is at capacity. Try again soon.", retryable=True
            )

    @contextmanager
    def admit_request(self, request: ChatRequest) -> Iterator[RequestHandler]:
        """Yield a handler for `request`, which counts as open within this context, or raise ApiError."""
        model = self.get_model(request.model)
        settings = self.settings
        experiment = model.prepared.experiment
        self._check_options(request, model)
        self.require_capacity(experiment.population)
        # The id is part of every call's key, so each request gets independent seeds and model draws.
        problem = Problem(
            experiment.benchmark,
            f"chatcmpl-{secrets.token_hex(12)}",
            request.messages[-1].content,
            own_format=model.own_format,
            history=request.history,
            columns=request.metadata,
        )
        self._store_request(problem, model)
        budget_usd = _select_lowest_limit(request.budget_usd, settings.request_budget_usd)
        handler = RequestHandler(self._context, model, request, problem, budget_usd)
        if seconds := _select_lowest_limit(request.deadline_seconds, settings.deadline_seconds):
            handler.shorten_deadline(seconds, "deadline")
        self._handlers.add(handler)
        self._open_answer_count += experiment.population
        self._request_count += 1
        try:
            yield handler
        finally:
            self._handlers.remove(handler)
            self._open_answer_count -= experiment.population
            if self._store:
                # A method that ended early produces fewer answers than were added to the progress total.
                skipped_count = model.answer_count - handler.records.planned_answer_count
                self._store.session.progress.remove_planned_work(skipped_count, {})
            # A run keeps all failures in order to retry them. A server needs only recent ones, for `status`.
            self._context.client.totals.trim_failures(_RETAINED_FAILURES)

    def _check_options(self, request: ChatRequest, model: ServedModel) -> None:
        """Raise ApiError if `model` cannot apply the budget or a sampling setting of `request`."""
        if request.budget_usd is not None and not model.is_priced:
            raise make_unsupported_error("budget_usd", f"The models of {model.name} have no prices.")
        for name, value in request.sampling_settings.items():
            if any(self._ignores_setting(member, name, value) for member in model.members.values()):
                raise make_unsupported_error(name, f"A model of {model.name} does not apply it.")
        if request.tools or request.functions:
            self.log.write_throttled("tools", "A request offered tools. No response calls a client's tools.")

    def _ignores_setting(self, member: Model, name: str, value: object) -> bool:
        """Return whether `member` omits the setting `name`, or its provider would ignore `value` for it."""
        pool = self._context.client.endpoints.open_pools.get(member.endpoint)
        member = member.model_copy(update={name: value})
        return name in member.omit or any(
            problem.startswith(name)
            for replica in (pool.replicas if pool else ())
            for problem in replica.dialect.find_ignored_settings(member, replica.listing.get(member.name))
        )

    def _store_request(self, problem: Problem, model: ServedModel) -> None:
        try:
            if self._store:
                self._store.add_request(problem, model.prepared.experiment)
        except TtsError as error:
            self.log.write_throttled("stopped", str(error))
            raise ApiError(503, "cannot_store", "The server cannot store the request.") from None


def _select_lowest_limit(*limits: float | None) -> float | None:
    return min((limit for limit in limits if limit is not None), default=None)


@asynccontextmanager
async def open_service(
    job: Job, settings: ServerSettings, log: Callable[[str], None]
) -> AsyncIterator[Service]:
    """Yield a service for `job`, after the checks of methods, API keys and model names that a run makes."""
    require_features(*get_features(job, ["serve"]))
    source = job.file or job.name
    directory = settings.output_directory
    # Without a job file, `grade` and `analyze` do not add the benchmarks' problems to the stored run.
    job = job.model_copy(update={"name": f"serve-{job.name}", "file": None})
    inputs = read_inputs(job, {name: [] for name in job.benchmarks})
    job, experiments = await prepare_experiments(job, inputs.prompts, has_store=False)
    models = build_served_models(job, experiments)
    limit_usd = job.budget_usd if settings.budget_usd is None else settings.budget_usd
    _require_prices(job, source, _select_lowest_limit(limit_usd, settings.request_budget_usd))
    async with AsyncExitStack() as stack:
        spend_file = stack.enter_context(open_spend_file(directory, limit_usd))
        _require_prices(
            job, source, spend_file.limit_usd, f" {directory} keeps the budget of an earlier start."
        )
        server_log = ServerLog(log)
        client_factory = _build_client_factory(job, directory, spend_file, server_log)
        store = None
        if settings.store:
            inputs = replace(inputs, job=job.model_copy(update={"budget_usd": spend_file.limit_usd}))
            store = await stack.enter_async_context(open_request_store(inputs, directory, client_factory))
            client = store.session.client
        else:
            client_tasks = await stack.enter_async_context(open_task_group())
            client = client_factory(client_tasks, discard_row, lambda event, details: None, UsageTotals())
            stack.push_async_callback(client.close)
        tasks = await stack.enter_async_context(open_task_group())
        stack.callback(tasks.cancel_scope.cancel)

        def log_grader_failure(_: Problem, cause: str | None) -> None:
            server_log.write_throttled("grader_error", f"The grader failed on an answer: {cause!r}")

        extractor = await stack.enter_async_context(open_extractor(log_grader_failure))
        service = Service(models, settings, client, extractor, store, server_log)
        for warning in await client.endpoints.check_models(job.get_generation_models()):
            log(warning)
        tasks.start_soon(spend_file.sync_periodically)
        if store:
            tasks.start_soon(store.flush_periodically)
        yield service


def _build_client_factory(job: Job, directory: Path, spend_file: SpendFile, log: ServerLog) -> ClientFactory:
    """Return a factory of the server's root client, which keeps its spend and overruns in `spend_file`."""

    def create_server_client(
        tasks: TaskGroup, sink: RowSink, on_event: EventCallback, totals: UsageTotals
    ) -> Client:
        def handle_event(event: str, details: dict[str, Any]) -> None:
            if event == "overrun":
                spend_file.record_overrun(details["model"], job.models[details["model"]], details["times"])
            log.handle_event(event, details)
            on_event(event, details)

        return create_client(
            job,
            tasks,
            directory,
            budget=spend_file.create_budget(sink),
            totals=totals,
            sink=sink,
            on_event=handle_event,
            overrun_factors=spend_file.get_overrun_factors(job.models),
            persistent=True,
        )

    return create_server_client


def _require_prices(job: Job, source: str, budget_usd: float | None, hint: str = "") -> None:
    """Raise InputError if a generation model of `job` cannot be used with `budget_usd`.

    `source` names the job in the error message, and `hint` is appended to it.
    """
    # A server calls no judge or summariser, so errors in those models are ignored.
    called_models = set(map(get_base_setting, job.get_generation_models()))
    for key_path, message in find_model_errors(job.model_copy(update={"budget_usd": budget_usd})):
        if key_path[1] in called_models:  # `key_path` starts with "models" and the name.
            raise InputError(f"{source}: {'.'.join(map(str, key_path))}: {message}{hint}")
