"""The session: an open run directory with its client, log and progress."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from tts_async.config.job import Job
from tts_async.config.prompts import Prompts, load_prompts
from tts_async.errors import Halted, TtsError
from tts_async.models.client.budget import Budget, RowSink
from tts_async.models.client.client import Client, create_client
from tts_async.models.client.usage_totals import UsageTotals, read_usage_totals
from tts_async.models.types import EventCallback
from tts_async.session.log import create_logger
from tts_async.session.progress import Display, Progress
from tts_async.session.shard_handover import acquire_budget
from tts_async.session.trust import is_trusted
from tts_async.store.files import translate_write_error
from tts_async.store.manifest import ModelObservations
from tts_async.store.retired import retire_suspects
from tts_async.store.run import RETIRED, Run
from tts_async.store.schemas import PAID_TABLES
from tts_async.store.status import write_status
from tts_async.store.writer import RunWriter
from tts_async.utils.redaction import redact_text
from tts_async.utils.tasks import open_task_group
from tts_async.utils.text import format_count, format_usd

SHUTDOWN_GRACE_SECONDS = 10
HEARTBEAT_SECONDS = 0.5
# The interval between status file writes grows to this, so that they do not dominate a slow run's I/O.
_MAX_STATUS_INTERVAL_SECONDS = 3.0


# Creates a session's client from the session's task group, row sink, event callback and totals.
type ClientFactory = Callable[[TaskGroup, RowSink, EventCallback, UsageTotals], Client]


class Session:
    """The resources that a stage uses. `job` is the manifest's job, plus this command's credentials."""

    def __init__(
        self,
        writer: RunWriter,
        job: Job | None,
        trusted_files: Collection[str],
        display: Display | None,
        log_descriptor: int,
        tasks: TaskGroup,
        client_factory: ClientFactory | None,
    ) -> None:
        self.writer, self.run = writer, Run(writer.directory)
        if writer.is_secondary:
            self.run.pin_tables()
        self.job = job or self.run.manifest.job
        self.prompts = Prompts(load_prompts().texts | self.run.manifest.prompts)
        self.log = create_logger(log_descriptor, self.job.find_secrets())
        quarantine_note = _quarantine_responses(writer, self.run)
        totals = read_usage_totals(self.run)
        self.progress = Progress(self.run, totals, display)
        client_factory = client_factory or self._create_client
        self.client = client_factory(tasks, self.store_row, self.handle_event, totals)
        for note in filter(None, [*writer.notes, quarantine_note]):
            self.log.warning("recovered", note=note)
            self.progress.show_message(note)
        self.interrupted = False
        self._has_acquired_budget = self.run.manifest.budget_usd is None
        self._trusted_files = trusted_files
        self._shutdown_deadline = math.inf
        self._stage_scope = anyio.CancelScope()
        self._start_time = self._next_status_time = time.monotonic()

    def is_trusted(self, reference: str) -> bool:
        """Return whether the method or grader `reference` may be executed for this run."""
        return is_trusted(reference, self._trusted_files)

    @contextmanager
    def enter_stage(self, stage: str) -> Iterator[anyio.CancelScope]:
        """Yield the cancel scope of `stage`. The session cancels it to abandon the calls in flight."""
        self.progress.start_stage(stage)
        self.log.info("stage", stage=stage)
        with anyio.CancelScope() as self._stage_scope:
            yield self._stage_scope

    def interrupt(self, wait_for_all_calls: bool = False) -> None:
        """Stop sending, and let the paid calls in flight finish.

        Unpaid calls get `SHUTDOWN_GRACE_SECONDS`, or unlimited time if `wait_for_all_calls` is true.
        """
        self.interrupted = True
        self.progress.mark_stopping()
        self.client.stop()
        self.log.info("interrupted", in_flight=len(self.client.costs.in_flight))
        grace_seconds = math.inf if wait_for_all_calls else SHUTDOWN_GRACE_SECONDS
        self._shutdown_deadline = asyncio.get_running_loop().time() + grace_seconds
        amounts = [call.reservation.usd for call in self.client.costs.in_flight if call.reservation]
        if amounts:  # `run_heartbeat` applies the deadline once these calls have ended.
            self.progress.show_message(
                f"Stopping after {format_count(len(amounts), 'paid call')} in flight. Press Ctrl-C again to "
                f"exit now, which discards their responses and counts up to {format_usd(sum(amounts))} "
                "as spent."
            )
        else:
            timing = "after the calls in flight" if wait_for_all_calls else f"within {grace_seconds} s"
            self.progress.show_message(f"Stopping {timing}. Press Ctrl-C again to exit now.")
            self._stage_scope.deadline = self._shutdown_deadline

    def save_manifest(self) -> None:
        """Save the manifest. If that fails, stop the client."""
        try:
            self.run.manifest.save(self.run.directory)
        except OSError as error:
            self.client.stop(translate_write_error(self.run.directory, error))

    def quarantine_responses(self) -> None:
        """Move the responses that a guard flagged out of the run, with everything derived from them."""
        if note := _quarantine_responses(self.writer, self.run):
            self.log.warning("set_aside", note=note)
            self.progress.show_message(note)
        self.progress.recount_answers()

    def publish_status(self, state: str, cause: str = "failed", message: str = "") -> None:
        """Show the status, and write it to the status file if a write is due or `state` is final.

        `cause` and `message` say why an incomplete run ended. They go only to the file, because the command
        prints its own error.
        """
        status = self.progress.build_status(state, self.client)
        self.progress.show_status(status)
        now = time.monotonic()
        is_due = now >= self._next_status_time or state != "running"
        if is_due and not self.writer.is_secondary:  # The file belongs to the process that is generating.
            # The interval is 5% of the elapsed time, up to the maximum.
            self._next_status_time = now + min(_MAX_STATUS_INTERVAL_SECONDS, (now - self._start_time) / 20)
            if message:
                ending = {"cause": cause, "message": redact_text(message, self.job.find_secrets())}
                status = status | {"ending": ending}
            with suppress(OSError):  # The writer reports a full disk.
                write_status(self.run.directory, status)

    def store_row(self, table: str, row: Mapping[str, object]) -> None:
        """Append `row` to `table`. Before the first reservation, take over the budget of merged shards."""
        if table == "reservations" and not self._has_acquired_budget:
            acquire_budget(self.run.directory, is_shard=bool(self.run.manifest.shards))
            self._has_acquired_budget = True
        try:
            self.writer.append(table, row)
        except TtsError:
            self._stage_scope.cancel()  # Do not wait for responses that cannot be stored.
            raise

    def handle_event(self, event: str, details: dict[str, Any]) -> None:
        """Log an `event` from the client, and update the manifest or the display if it affects them."""
        log = {"call_failed": self.log.warning, "stopped": self.log.error}.get(event, self.log.info)
        log(event, **details)
        if event == "simulated" and not self.run.manifest.simulated:
            self.run.manifest.simulated = True
            self.save_manifest()
        if event == "overrun":
            self._record_overrun(details["model"], details["times"], details["past_cap"])
        if event == "stopped" and (call_count := len(self.client.costs.in_flight)):
            reason = details["reason"].splitlines()[0]
            self.progress.show_message(
                f"{reason}\nSending has stopped; waiting for {format_count(call_count, 'call')} in flight."
            )
        if event == "open_file_limit":
            self.progress.show_message(
                f"The limit on open files allows only {details['limit']:,} connections. {details['fix']}"
            )
        if event == "server_starting" and details["serve"] == "local":
            self.progress.show_message(f"Starting a local server for {', '.join(details['models'])}.")

    def _create_client(
        self, tasks: TaskGroup, sink: RowSink, on_event: EventCallback, totals: UsageTotals
    ) -> Client:
        manifest = self.run.manifest
        factors = {name: observations.overrun for name, observations in manifest.observed.items()}
        return create_client(
            self.job,
            tasks,
            self.run.directory,
            budget=Budget(manifest.budget_usd, sink, totals.sum_usage().usd, totals.unconfirmed_usd),
            totals=totals,
            sink=sink,
            on_event=on_event,
            overrun_factors={name: factor for name, factor in factors.items() if factor > 1},
        )

    def _record_overrun(self, model: str, factor: float, exceeds_max_tokens: bool) -> None:
        """Save the overrun `factor` of `model` in the manifest. Tell the user if it is the first."""
        observations = self.run.manifest.observed.setdefault(model, ModelObservations())
        if observations.overrun == 1:
            cause = "the billed cost exceeds usd_per_million"
            if exceeds_max_tokens:
                cause = "max_tokens does not limit its reasoning"
            self.progress.show_message(
                f"models.{model}: {cause}, so its calls now reserve {factor:.1f} times as much."
            )
        observations.overrun = factor
        self.save_manifest()

    async def run_heartbeat(self) -> None:
        """Publish the status periodically, and react to an interrupt's deadline and to write errors."""
        while True:
            if self.interrupted and not any(call.reservation for call in self.client.costs.in_flight):
                self._stage_scope.deadline = self._shutdown_deadline
            if self.writer.sync_error:
                self.client.stop(self.writer.sync_error)
            self.publish_status("running")
            await anyio.sleep(HEARTBEAT_SECONDS)


@asynccontextmanager
async def open_session(
    writer: RunWriter,
    display: Display | None = None,
    *,
    job: Job | None = None,
    trusted: Collection[str] = (),
    client_factory: ClientFactory | None = None,
) -> AsyncIterator[Session]:
    """Yield a session on the run of `writer`. `trusted` lists the custom code files that it may execute.

    Unless `client_factory` is given, the session's client uses the budget that is stored in the run.
    """
    with (writer.directory / "log.jsonl").open("ab") as log_file:
        async with open_task_group() as client_tasks:
            session = Session(writer, job, trusted, display, log_file.fileno(), client_tasks, client_factory)
            try:
                async with open_task_group() as tasks:
                    tasks.start_soon(session.run_heartbeat)
                    yield session
                    tasks.cancel_scope.cancel()
            finally:
                await session.client.close()


def _quarantine_responses(writer: RunWriter, run: Run) -> str | None:
    """Move the responses that a guard listed in `run.manifest.suspects` to `retired/`.

    Return a message if any rows were moved. Raise Halted if there are such responses but `writer` is
    secondary, since only the primary writer may move rows.
    """
    if not run.manifest.suspects:
        return None
    if writer.is_secondary:
        raise Halted(
            f"The run in {run.directory} is stopping to quarantine flagged responses. Try again later."
        )
    directory = run.directory / RETIRED / f"guard-{time.time_ns()}"
    answer_count = retire_suspects(run, {name: writer.get_table(name) for name in PAID_TABLES}, directory)
    run.manifest.suspects = []
    run.manifest.save(run.directory)
    if not directory.exists():
        return None
    return (
        f"The flagged responses and {format_count(answer_count, 'answer')} were moved out of the run and its "
        f"report, to {directory}."
    )
