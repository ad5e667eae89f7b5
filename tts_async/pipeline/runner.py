"""Runs the pipeline's stages in order, skipping those whose inputs and outputs have not changed.

Only this module decides whether a result is stale. When a stage completes, its fingerprint and the digests of
its output files are saved in the stage's record.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import anyio
import orjson
from anyio import to_thread

from tts_async.config.job import Job
from tts_async.config.loader import load_job
from tts_async.config.shard import Shard
from tts_async.errors import Halted, InputError, TtsError
from tts_async.pipeline.generation.dry_run import prepare_experiments
from tts_async.pipeline.generation.stage import GenerateStage
from tts_async.pipeline.grading.gold_check import require_answerable_problem
from tts_async.pipeline.preflight import prepare_models, require_libraries
from tts_async.session.inputs import JobInputs, read_inputs
from tts_async.session.manifest_update import update_manifest
from tts_async.session.progress import Display
from tts_async.session.session import Session, open_session
from tts_async.session.stage import MissingOutput, Stage
from tts_async.session.stored_trajectories import copy_stored_answers
from tts_async.session.trust import read_trusted_files, trust_files
from tts_async.store import layout
from tts_async.store.files import CorruptFileError, write_atomically
from tts_async.store.manifest import is_run_directory
from tts_async.store.run import Run, compute_file_digest, translate_corruption_errors
from tts_async.store.status import read_ending
from tts_async.store.writer import DirectoryLockedError, RunWriter
from tts_async.utils.hashing import stable_hash
from tts_async.utils.text import format_usd

STAGES = ("generate", "grade", "embed", "analyze", "report")


@dataclass(frozen=True)
class RunOptions:
    display: Display | None = None
    # Receives the session as soon as it opens, so that the caller can interrupt it.
    on_session: Callable[[Session], None] = lambda session: None
    ray_address: str | None = None
    skipped_stages: Collection[str] = ()  # The existing outputs of these stages are used as they are.
    budget_setting: str = "budget_usd"  # The key or option that messages tell the user to raise.


@dataclass(frozen=True)
class RunResult:
    run: Run
    report_path: Path | None
    incomplete_error: TtsError | None  # The reason that the run is incomplete, or None.
    interrupted: bool = False
    budget_exhausted: bool = False  # Whether the budget is the cause of `incomplete_error`.


def _get_later_stage_names(until: str) -> tuple[str, ...]:
    return STAGES[1 : STAGES.index(until) + 1]


def _create_later_stages(options: RunOptions) -> Iterator[Stage]:
    """Yield the stages after generation. Each is imported on demand, so that `generate` starts quickly."""
    from tts_async.pipeline.grading.stage import GradeStage

    yield GradeStage()
    from tts_async.pipeline.embedding.stage import EmbedStage

    yield EmbedStage()
    from tts_async.pipeline.analysis.stage import AnalysisStage

    yield AnalysisStage(options.ray_address)
    from tts_async.pipeline.report.stage import ReportStage

    yield ReportStage()


def get_default_run_directory(job: Job, shard: Shard | None = None) -> Path:
    return Path("runs") / (f"{job.name}-shard-{shard.number}-of-{shard.total}" if shard else job.name)


async def run_job(
    inputs: JobInputs, run_directory: Path, until: str = "report", options: RunOptions | None = None
) -> RunResult:
    """Apply `inputs` to `run_directory`, and run the stages from generation through `until`."""
    job, experiments = await prepare_experiments(inputs.job, inputs.prompts, inputs.problems)
    inputs = replace(inputs, job=job)
    if not is_run_directory(run_directory):  # A stored run always resumes.
        for name, problems in inputs.problems.items():
            await require_answerable_problem(job.benchmarks[name].grader_name, problems)
    with translate_corruption_errors(run_directory), RunWriter(run_directory) as writer:
        merged_job = apply_job(writer, inputs, generating=True)
        copy_stored_answers(writer, job)
        trusted = _trust_job(run_directory, job)
        preflight = partial(prepare_models, job, _get_later_stage_names(until))
        generate = GenerateStage(inputs, experiments, preflight)
        return await _run_pipeline(writer, until, options, generate=generate, job=merged_job, trusted=trusted)


async def run_stages(
    run_directory: Path, until: str, *, use_stored_settings: bool = False, options: RunOptions | None = None
) -> RunResult:
    """Run the stages after generation, through `until`, on the run in `run_directory`.

    Edits to the run's job file are applied first, unless `use_stored_settings` is true. Custom code that is
    not yet trusted for this run is executed only if `until` is "grade".
    """
    job = Run(run_directory).manifest.job
    trusted = read_trusted_files(run_directory)
    with translate_corruption_errors(run_directory), RunWriter(run_directory) as writer:
        require_plan(Run(run_directory))
        if not use_stored_settings and job.file and Path(job.file).is_file():
            try:
                inputs = read_inputs(load_job(job.file, job, overrides=job.overrides), run_code=False)
                job = apply_job(writer, inputs, generating=False)
            except InputError as error:
                raise InputError(
                    f"{error}\nTo use the settings stored with the run, add --stored."
                ) from error
            if job.file in trusted:
                trusted = trust_files(run_directory, inputs.job.get_plugin_files())
        if until == "grade":
            trusted = _trust_job(run_directory, job)
        return await _run_pipeline(writer, until, options, job=job, trusted=trusted)


async def run_offline(run_directory: Path, until: str, options: RunOptions | None = None) -> RunResult:
    """Run the stages after generation, through `until`, without model calls. The run may be live."""
    run = Run(run_directory)
    with translate_corruption_errors(run_directory), ExitStack() as stack:
        try:
            writer = stack.enter_context(RunWriter(run_directory))
        except DirectoryLockedError:
            if run.needs_migration:
                raise
            writer = stack.enter_context(RunWriter(run_directory, is_secondary=True))
        require_plan(run)
        trusted = read_trusted_files(run_directory)
        return await _run_pipeline(writer, until, options, trusted=trusted, offline=True)


async def run_as_secondary(run_directory: Path, until: str, options: RunOptions) -> RunResult:
    """Run like `run_offline`, but never lock the run, write a paid table or execute custom code."""
    with translate_corruption_errors(run_directory), RunWriter(run_directory, is_secondary=True) as writer:
        require_plan(Run(run_directory))
        return await _run_pipeline(writer, until, options, offline=True)


def _trust_job(run_directory: Path, job: Job) -> set[str]:
    """Mark the file and the custom code of `job` as trusted for the run, and return all its trusted files."""
    return trust_files(run_directory, {*filter(None, [job.file]), *job.get_plugin_files()})


async def _run_pipeline(
    writer: RunWriter,
    until: str,
    options: RunOptions | None,
    *,
    generate: GenerateStage | None = None,
    job: Job | None = None,
    trusted: Collection[str] = (),
    offline: bool = False,
) -> RunResult:
    """Open a session, run `generate`, if given, and the later stages through `until`, and return the outcome.

    `job` is the run's merged job with its credentials, or None to use the stored one. `trusted` lists the
    custom code files that may be executed. If `offline` is true, no model is called.
    """
    options = options or RunOptions()
    generation_ending = None if generate else read_ending(writer.directory)
    async with open_session(writer, options.display, job=job, trusted=trusted) as session:

        def publish_ending(state: str, cause: str, message: str) -> None:
            """Publish the final status. If answers are missing, keep the reason that generation ended."""
            if generation_ending and not session.progress.has_every_answer:
                cause, message = generation_ending["cause"], generation_ending["message"]
            session.publish_status(state, cause, message)

        options.on_session(session)
        if offline:
            session.client.stop()
        try:
            names = [name for name in _get_later_stage_names(until) if name not in options.skipped_stages]
            await require_libraries(
                session,
                generate.job if generate else None,
                names,
                uses_ray=bool(options.ray_address),
                offline=offline,
            )
            later_stages = islice(_create_later_stages(options), STAGES.index(until))
            result = await _run_in_order(
                session, chain([generate] if generate else [], later_stages), options
            )
        except BaseException as error:
            publish_ending("incomplete", "failed", str(error) if isinstance(error, TtsError) else "")
            raise
        is_complete = session.progress.has_every_answer and not result.incomplete_error
        cause = (
            "interrupted" if result.interrupted else "out of budget" if result.budget_exhausted else "failed"
        )
        publish_ending("complete" if is_complete else "incomplete", cause, str(result.incomplete_error or ""))
        return result


async def _run_in_order(session: Session, stages: Iterable[Stage], options: RunOptions) -> RunResult:
    """Run the stale `stages`. Stop after an interrupt, or after an error if the run has no answers."""
    missing: list[MissingOutput] = []
    last_stage = None
    for stage in stages:
        failed_without_answers = session.client.error and not session.progress.answers_done
        if session.interrupted or (last_stage and failed_without_answers):
            break
        if stage.name not in options.skipped_stages:
            missing += await _run_if_stale(stage, session)
        last_stage = stage.name
    error = _build_incomplete_error(session, missing, options.budget_setting)
    session.log.info("finished", shortfall=error and str(error))
    report_path = session.run.report_path if last_stage == "report" and not session.interrupted else None
    was_stopped = session.interrupted or session.client.error
    budget_exhausted = bool(error and session.client.budget.refusal_count and not was_stopped)
    return RunResult(session.run, report_path, error, session.interrupted, budget_exhausted)


async def _run_if_stale(stage: Stage, session: Session) -> list[MissingOutput]:
    """Run `stage` unless its record is current, and return the outputs that are missing."""
    run = session.run
    with session.enter_stage(stage.name), ExitStack() as stack:
        while True:
            try:
                stack.enter_context(session.writer.lock_stage(stage.name, stage.tables))
                break
            except DirectoryLockedError:
                # A live run may hold the lock of a stage with paid calls for hours. Other stages end soon.
                if session.writer.is_secondary and stage.tables:
                    return []
                await anyio.sleep(0.2)
        missing = []
        if not await to_thread.run_sync(_is_current, stage, session):
            mark_outdated(run, stage.name)
            _save_record(run, stage.name, {})  # Invalidate the record, in case the stage does not finish.
            missing = await stage.run(session)
            if session.interrupted:
                return missing
            if not missing:
                _save_record(run, stage.name, await to_thread.run_sync(_build_record, stage, session))
        run.get_outdated_marker_path(stage.name).unlink(missing_ok=True)
    for output in missing:
        if not output.fails_run:
            session.progress.show_message(output.message)
    return missing


def _is_current(stage: Stage, session: Session) -> bool:
    """Return whether the record of `stage` is current. Delete damaged outputs, so that they are rebuilt."""
    run = session.run
    stored = {}
    with suppress(OSError, ValueError, TypeError):
        stored = dict(orjson.loads(run.get_stage_record_path(stage.name).read_bytes()))
    digests = _compute_output_digests(stage, run)
    for name, digest in digests.items():
        if name.endswith(".parquet") and digest != stored.get(name):
            try:
                layout.verify_file(run.directory / name)
            except CorruptFileError:
                session.progress.show_message(f"{run.directory / name} is damaged and will be rebuilt.")
                (run.directory / name).unlink()
    return bool(stored) and stored == digests | {
        "fingerprint": stable_hash(stage.compute_fingerprint(session))
    }


def _build_record(stage: Stage, session: Session) -> dict[str, object]:
    digests = _compute_output_digests(stage, session.run)
    return {**digests, "fingerprint": stable_hash(stage.compute_fingerprint(session))}


def _compute_output_digests(stage: Stage, run: Run) -> dict[str, str | None]:
    paths = (path for pattern in stage.outputs for path in run.directory.glob(pattern) if path.is_file())
    return {str(path.relative_to(run.directory)): compute_file_digest(path) for path in paths}


def _save_record(run: Run, stage: str, record: dict[str, object]) -> None:
    with write_atomically(run.get_stage_record_path(stage), durable=False) as temporary_path:
        temporary_path.write_bytes(orjson.dumps(record, option=orjson.OPT_INDENT_2))


def mark_outdated(run: Run, first_stage: str) -> None:
    """Mark the results of `first_stage` and all later stages as possibly outdated, for readers of `run`."""
    for stage in STAGES[STAGES.index(first_stage) :]:
        run.get_outdated_marker_path(stage).parent.mkdir(exist_ok=True)
        run.get_outdated_marker_path(stage).touch()


def apply_job(writer: RunWriter, inputs: JobInputs, *, generating: bool) -> Job:
    """Return the merged job from `update_manifest`, and mark the results as outdated if it changed."""
    job, changed = update_manifest(writer, inputs, generating=generating)
    if changed:
        mark_outdated(Run(writer.directory), "grade")
    return job


def require_plan(run: Run) -> None:
    """Raise InputError if the `plan` or `problems` file of `run` is missing."""
    for path in map(run.get_table_path, ("plan", "problems")):
        if not path.exists():
            raise InputError(
                f"{path} is missing. Repeat the run's `tts-async run` command, which writes it again."
            )


def _build_incomplete_error(
    session: Session, missing: list[MissingOutput], budget_setting: str
) -> TtsError | None:
    """Return the error that explains why the run is incomplete, or None if it is complete."""
    client = session.client
    if client.error:
        return client.error
    if session.interrupted:
        return Halted("Stopped. Every response that arrived is stored; the same command resumes the run.")
    lines = [output.message for output in missing if output.fails_run]
    if not lines:
        return None
    if client.budget.refusal_count:
        lines += _describe_exhausted_budget(session, budget_setting)
    for cause, summary in session.progress.summarize_failures().items():
        lines.append(f"{summary['calls']:,} calls failed with {cause}, such as: {summary['example']}")
    retry_hint = " and retries the failed calls" if client.totals.failures else ""
    return Halted("\n".join([*lines, f"The same command resumes the run{retry_hint}."]))


def _describe_exhausted_budget(session: Session, budget_setting: str) -> Iterator[str]:
    """Yield lines on how much of the budget is used, which tell the user to raise `budget_setting`."""
    budget = session.client.budget
    subject = "This shard's budget" if session.run.manifest.shards else "The budget"
    usage = f"{format_usd(budget.spent_usd + budget.unconfirmed_usd)} used"
    if budget.last_reservation_usd > budget.remaining_usd:
        usage += f", and the next call may cost {format_usd(budget.last_reservation_usd)}"
    yield (
        f"{subject} of {format_usd(budget.limit_usd or 0)} does not cover the remaining work ({usage}). "
        f"Raise {budget_setting} to continue."
    )
    if budget.unconfirmed_usd:
        can_look_up = session.run.read_open_reservations().filter(confirmed=False)["call_id"].count()
        lookup_hint = " The next run looks up their cost at the provider again." if can_look_up else ""
        yield (
            f"Of the amount used, {format_usd(budget.unconfirmed_usd)} is unconfirmed: it is the maximum "
            f"cost of calls whose actual cost is unknown.{lookup_hint} If your bill is lower than the "
            f"amount used, you can safely add the difference to {budget_setting}."
        )
