"""Stores a server's requests as an ordinary run, in which each request is a problem with one trajectory."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pyarrow as pa
from anyio import to_thread

from tts_async.config.job import Experiment
from tts_async.datasets.problem import Problem
from tts_async.errors import TtsError
from tts_async.pipeline.runner import apply_job, mark_outdated
from tts_async.session.inputs import JobInputs
from tts_async.session.session import ClientFactory, Session, open_session
from tts_async.session.trust import trust_files
from tts_async.store import layout
from tts_async.store.files import fsync_path, translate_write_error
from tts_async.store.journal import JournalWriter
from tts_async.store.run import Run, translate_corruption_errors
from tts_async.store.schemas import EXPERIMENT_COLUMNS, FILE_TABLES
from tts_async.store.snapshot import to_frame
from tts_async.store.writer import SYNC_SECONDS, RunWriter

_MIN_FLUSH_INTERVAL_SECONDS = 1.0
# A flush rewrites the `problems` and `plan` files, so the next one waits this many times its duration.
_FLUSH_INTERVAL_RATIO = 20
_JOURNAL_DIRECTORY = "requests"  # Holds the requests that are not yet in those two files.
# The job name of requests in the plan. Under the server's job name, each restart would replace their rows.
_PLAN_JOB_NAME = "requests"


class RequestStore:
    """A server's run directory. Each request is journalled before any call is made for it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._journal = JournalWriter(session.run.directory / _JOURNAL_DIRECTORY)
        self._registered_labels: set[tuple[str, ...]] = set()
        self._has_new_rows = False

    def add_request(self, problem: Problem, experiment: Experiment) -> None:
        """Journal `problem`, with a plan for one trajectory of `experiment`."""
        answer_count = experiment.states * experiment.population
        plan = {
            "job": _PLAN_JOB_NAME,
            **dict(zip(EXPERIMENT_COLUMNS, experiment.label, strict=True)),
            "seed": 0,
        }
        sizes = {"states": experiment.states, "answers": answer_count, "population": experiment.population}
        try:
            if experiment.label not in self._registered_labels:
                self._register_experiment(experiment)
            # The row has the columns of both `problems` and `plan`. A journal row needs a `key`.
            self._journal.append({"key": 0, **problem.to_row(), **plan, **sizes})
        except OSError as error:
            raise translate_write_error(self.session.run.directory, error) from error
        self.session.progress.add_planned_answers(answer_count)

    def store_row(self, table: str, row: Mapping[str, object]) -> None:
        self.session.store_row(table, row)
        self._has_new_rows = True
        if table == "answers":
            self.session.progress.record_answer()

    async def flush_periodically(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._sync_periodically)
            tasks.start_soon(self._flush_at_intervals)

    async def _sync_periodically(self) -> None:
        """Make the journal durable as often as the calls are. A large run is flushed less often than that."""
        while True:
            await anyio.sleep(SYNC_SECONDS)
            try:
                await to_thread.run_sync(_sync_journal, self.session.run.directory / _JOURNAL_DIRECTORY)
            except OSError as error:
                self.session.client.stop(translate_write_error(self.session.run.directory, error))

    async def _flush_at_intervals(self) -> None:
        interval = _MIN_FLUSH_INTERVAL_SECONDS
        while True:
            await anyio.sleep(interval)
            start_time = time.monotonic()
            try:
                await self.flush_requests()
            except TtsError as error:
                self.session.client.stop(error)
            interval = max(
                _MIN_FLUSH_INTERVAL_SECONDS, _FLUSH_INTERVAL_RATIO * (time.monotonic() - start_time)
            )

    async def flush_requests(self) -> None:
        """Move the journalled requests into `problems` and `plan`, and mark the run's grades as outdated."""
        if (segments := self._journal.close_segments()) or self._has_new_rows:
            self._has_new_rows = False
            await to_thread.run_sync(_flush_segments, self.session.writer, self.session.run, segments)

    def _register_experiment(self, experiment: Experiment) -> None:
        """Add `experiment` to the manifest, which lists each planned experiment at its largest size."""
        manifest = self.session.run.manifest
        experiments = {stored.label: stored for stored in manifest.job.experiments}
        previous = experiments.get(experiment.label, experiment)
        sizes = {
            "seeds": 1,
            "states": max(previous.states, experiment.states),
            "population": max(previous.population, experiment.population),
        }
        experiments[experiment.label] = experiment.model_copy(update=sizes)
        manifest.job = manifest.job.model_copy(update={"experiments": tuple(experiments.values())})
        manifest.save(self.session.run.directory)
        self._registered_labels.add(experiment.label)


def _sync_journal(directory: Path) -> None:
    for path in [*layout.list_segments(directory), directory]:
        with suppress(FileNotFoundError):  # A flush has moved the segment's rows and deleted it.
            fsync_path(path)


def _flush_segments(writer: RunWriter, run: Run, segments: Sequence[Path]) -> None:
    """Add the requests in `segments` to `run`, and delete `segments`. This is safe to repeat after a kill.

    `problems` is written before `plan`, so that a reader finds every planned problem.
    """

    def read_new_rows(table: str) -> Iterator[pa.Table]:
        with layout.open_part(run.get_table_path(table)) as file:
            stored_ids = to_frame(file.read(["problem"], use_threads=False)).to_series().implode()
        for path in segments:
            rows = layout.parse_segment(path.read_bytes(), FILE_TABLES[table], path).rows
            is_stored = to_frame(rows.select(["problem"])).to_series().is_in(stored_ids)
            yield rows.filter((~is_stored).to_arrow())

    try:
        mark_outdated(run, "grade")
        if segments:
            writer.extend_file_table("problems", read_new_rows("problems"))
            writer.extend_file_table("plan", read_new_rows("plan"))
        for path in segments:
            path.unlink()
    except OSError as error:
        raise translate_write_error(writer.directory, error) from error


@asynccontextmanager
async def open_request_store(
    inputs: JobInputs, directory: Path, client_factory: ClientFactory
) -> AsyncIterator[RequestStore]:
    """Open `directory` as a run. Raise InputError if `inputs` is incompatible with its stored samples."""
    with translate_corruption_errors(directory), RunWriter(directory) as writer:
        # Recover the requests that an earlier server journalled but did not flush.
        if segments := layout.list_segments(directory / _JOURNAL_DIRECTORY):
            _flush_segments(writer, Run(directory), segments)
        job = apply_job(writer, inputs, generating=True)
        (directory / _JOURNAL_DIRECTORY).mkdir(exist_ok=True)
        if not (directory / "problems.parquet").exists():
            writer.replace_problems([])
        trusted_files = trust_files(directory, job.get_plugin_files())
        async with open_session(
            writer, job=job, trusted=trusted_files, client_factory=client_factory
        ) as session:
            session.progress.start_stage("serve")
            store = RequestStore(session)
            try:
                yield store
            finally:
                with anyio.CancelScope(shield=True):
                    await store.flush_requests()
                session.publish_status("stopped")
