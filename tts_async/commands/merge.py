"""The `merge` command: combine several runs into one."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from tts_async.config.shard import describe_shards
from tts_async.errors import InputError
from tts_async.pipeline.runner import mark_outdated, require_plan
from tts_async.session.manifest_merge import merge_metadata
from tts_async.session.manifest_update import reject_conflicting_files
from tts_async.session.shard_handover import find_open_shards, record_open_shards
from tts_async.session.trust import read_trusted_files, trust_files
from tts_async.store import status
from tts_async.store.manifest import is_run_directory
from tts_async.store.merge import MergeResult, merge_rows
from tts_async.store.retired import list_unfinished_drops
from tts_async.store.run import RETIRED, Run, translate_corruption_errors
from tts_async.store.writer import MergeKind, RunWriter, check_no_unfinished_merge
from tts_async.utils.text import format_count


def merge_runs(source_directories: Sequence[Path], output_directory: Path) -> list[str]:
    """Merge the runs in `source_directories` into `output_directory`, and return messages for the user.

    `output_directory` may already contain a run. The source runs are not modified.
    """
    distinct_directories = {directory.resolve(): directory for directory in source_directories}
    for resolved, directory in distinct_directories.items():
        if output_directory.resolve().is_relative_to(resolved):
            raise InputError(
                f"--out {output_directory} would modify {directory}, which is an input of the merge. Choose "
                "another directory. To add to an existing run, pass it only as --out."
            )
    sources = [Run(directory) for directory in distinct_directories.values()]
    for source in sources:
        check_no_unfinished_merge(source.directory)
        if list_unfinished_drops(source.directory):
            raise InputError(
                f"A drop in {source.directory} is unfinished. First run: tts-async report {source.directory}"
            )
        require_plan(source)
    if not is_run_directory(output_directory):
        reject_conflicting_files(output_directory)
        merge_metadata(sources)  # Reject incompatible runs before the output directory is created.
    command = shlex.join(
        ["tts-async", "merge", *map(str, source_directories), "--out", str(output_directory)]
    )
    with (
        translate_corruption_errors(output_directory),
        RunWriter(output_directory, resumed_merge=MergeKind.MERGE) as writer,
    ):
        open_shards = find_open_shards(sources)  # First, because a running shard adds rows meanwhile.
        result, notes = merge_into(writer, sources, command)
        record_open_shards(output_directory, open_shards)
    trust_files(
        output_directory, {file for source in sources for file in read_trusted_files(source.directory)}
    )

    run = Run(output_directory)
    if result.retired_trajectory_count:
        notes.append(
            f"{format_count(result.retired_trajectory_count, 'trajectory')} had been generated more than "
            f"once. The longest copy of each is kept. The others are in {output_directory / RETIRED}, and "
            "their cost counts as spent."
        )
    if run.manifest.shards:
        notes.append(f"{output_directory} contains only {describe_shards(run.manifest.shards)}.")
    plan = run.read_plan()
    if missing_count := int(plan["answers"].sum()) - run.read_planned_rows("answers", plan).height:
        notes.append(
            f"The run still lacks {format_count(missing_count, 'answer')}. To complete it, run the job with "
            "this --out."
        )
    new_calls = format_count(result.added_call_count, "new call")
    return [*writer.notes, *notes, f"Merged {format_count(len(sources), 'run')}, with {new_calls}."]


def merge_into(
    writer: RunWriter, sources: Sequence[Run], command: str, *, is_undo: bool = False
) -> tuple[MergeResult, list[str]]:
    """Merge `sources` into the run of `writer`, and return the result and notes for the user.

    On a conflict, the settings of `sources` and the trajectories of the target take precedence. With
    `is_undo`, both are reversed. `command` is shown to the user if the merge is interrupted.
    """
    directory = writer.directory
    existing = [Run(directory)] if is_run_directory(directory) else []
    manifest, problems, plan, notes = merge_metadata(
        [*existing, *sources] if is_undo else [*sources, *existing]
    )
    with writer.track_merge(MergeKind.UNDO if is_undo else MergeKind.MERGE, command):
        manifest.save(directory)
        writer.replace_problems(problems)
        target = Run(directory)
        mark_outdated(target, "grade")
        (directory / status.STATUS_FILE).unlink(missing_ok=True)
        runs = [*sources, target] if is_undo else [target, *sources]
        with writer.lock_stage("grade", ["verdicts"]), writer.lock_stage("embed", ["vectors"]):
            result = merge_rows(writer, runs, runs.index(target), is_undo=is_undo)
        # Replace the plan last: merging reads the target's old plan to tell which trajectories are finished.
        writer.replace_table("plan", plan)
    return result, notes
