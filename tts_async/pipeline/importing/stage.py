"""Creating a run directory from other tools' trajectories."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
from filelock import FileLock, Timeout

from tts_async.config.benchmark import Benchmark
from tts_async.config.job import Experiment, Job
from tts_async.datasets.problem import Problem
from tts_async.errors import InputError
from tts_async.pipeline.importing.experiments import (
    EXPERIMENT_COLUMNS,
    infer_experiments,
    infer_mixes,
    name_setting,
    set_primary,
)
from tts_async.pipeline.importing.importers.importer import ImportNotes
from tts_async.pipeline.importing.positions import reject_rows, renumber_positions
from tts_async.pipeline.importing.reader import TrajectoryReader
from tts_async.pipeline.importing.sources import Sources, find_sources
from tts_async.pipeline.importing.trees import compute_tree_positions
from tts_async.store.files import halt_on_full_disk
from tts_async.store.manifest import MANIFEST_FILE, Manifest
from tts_async.store.run import Run
from tts_async.store.writer import RunWriter
from tts_async.utils.text import format_count


def import_trajectories(
    paths: str | Path | Sequence[str | Path],
    out: str | Path,
    columns: Mapping[str, str] = {},
    *,
    primary: str | None = None,
    analysis: Mapping[str, Any] = {},
) -> Run:
    """Import `paths` (files, directories or globs) into the run directory `out`, and return the run.

    `columns` maps a field to the tables' name for its column. `primary` names the primary model of the mixes,
    and `analysis` has settings of the `[analysis]` table. Repeating an import changes only those two.
    Raises InputError.
    """
    patterns, out, notes = [paths] if isinstance(paths, str | Path) else paths, Path(out), ImportNotes()
    sources = find_sources(patterns, columns, notes)
    common_path = os.path.commonpath(Path(pattern).absolute() for pattern in patterns)
    benchmark = Benchmark(path=common_path, columns=dict(columns))

    def save_manifest(manifest: Manifest, directory: Path) -> None:
        job = manifest.job if primary is None else set_primary(manifest.job, primary)
        settings = job.analysis.model_validate(job.analysis.model_dump() | dict(analysis))
        manifest.model_copy(update={"job": job.model_copy(update={"analysis": settings})}).save(directory)

    try:
        if out.exists() and any(out.iterdir()):
            _require_identical_import(out, sources.digest, benchmark)
            if primary is not None or analysis:
                with RunWriter(out):
                    save_manifest(Run(out).manifest, out)
            return Run(out)
        target = out.resolve()
        with halt_on_full_disk(out), _create_temporary_directory(target) as temporary_directory:
            with RunWriter(temporary_directory / "run") as writer:
                job = _write_tables(sources, benchmark, notes, writer, target.name)
            manifest = Manifest(
                job=job,
                data_hashes=dict.fromkeys(job.benchmarks, sources.digest),
                imported_from=benchmark.path,
                import_notes=notes.list_sentences(),
            )
            save_manifest(manifest, writer.directory)
            writer.directory.rename(target)
    except OSError as error:
        raise InputError(
            f"{out} cannot be written: {error.strerror or error}. Choose another --out."
        ) from None
    return Run(out)


@contextmanager
def _create_temporary_directory(target: Path) -> Iterator[Path]:
    """Yield a locked directory beside `target` in which to build the run, so that no partial run appears.

    This also removes the temporary directories that killed imports left in the same parent directory.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = target.with_name(f".{target.name}.importing")
    for directory in target.parent.glob(".*.importing"):
        try:
            with FileLock(directory / "import.lock", blocking=False):
                shutil.rmtree(directory)
        except Timeout:
            if directory == temporary_directory:
                raise InputError(f"Another import into {target} is in progress. Wait for it.") from None
    with FileLock(temporary_directory / "import.lock"):
        try:
            yield temporary_directory
        finally:
            shutil.rmtree(temporary_directory)


def _require_identical_import(out: Path, digest: str, benchmark: Benchmark) -> None:
    """Raise InputError unless the run in `out` was imported from the same content and columns."""
    if (out / MANIFEST_FILE).is_file():
        manifest = Run(out).manifest
        has_same_columns = all(
            stored.columns == benchmark.columns for stored in manifest.job.benchmarks.values()
        )
        if manifest.imported_from and digest in manifest.data_hashes.values() and has_same_columns:
            return
    raise InputError(
        f"{out} already contains other data, and was left unchanged. Choose a new --out. "
        "To analyse several files together, name them all in one import."
    )


def _write_tables(
    sources: Sources, benchmark: Benchmark, notes: ImportNotes, writer: RunWriter, job_name: str
) -> Job:
    """Write the answers, vectors, plan and problems of `sources`, and return the job that describes them."""
    reader, spill_directory = TrajectoryReader(sources.read_rows(notes)), writer.directory.parent
    # A row's final position depends on rows that may come much later, so its text is spilled to disk.
    spilled_row_counts: dict[Path, int] = {}
    position_batches = []
    for batch in reader.read_batches():
        path = spill_directory / f"{len(spilled_row_counts)}.arrow"
        path.write_bytes(batch.contents.write_ipc(None, compression="lz4").getbuffer())
        spilled_row_counts[path] = batch.contents.height
        position_batches.append(batch.positions)
        if batch.vectors.height:
            writer.extend("vectors", batch.vectors)

    if not position_batches:
        raise InputError(" ".join([f"{benchmark.path} contains no answers.", *notes.list_sentences()]))
    schema = dict.fromkeys((*EXPERIMENT_COLUMNS, "problem"), pl.String) | {"seed": pl.Int32}
    settings = {
        experiment: name_setting(experiment, reader.model_counts) for experiment in reader.model_counts
    }
    labels = [(*item[:2], settings[item[:3]], *item[3:]) for item in reader.trajectories]
    trajectories = pl.DataFrame(labels, schema, orient="row").with_columns(
        experiment=pl.struct(EXPERIMENT_COLUMNS).rank("dense").cast(pl.Int32) - 1
    )
    positions = _compute_positions(pl.concat(position_batches), trajectories)
    experiments = infer_experiments(trajectories, positions)
    _add_tree_notes(positions, experiments, notes)
    variants = pl.Series("variant", [experiment.variant for experiment in experiments])
    trajectories = trajectories.with_columns(variants.gather(trajectories["experiment"])).drop("experiment")

    # Read each spilled batch back, and write it with its trajectory columns and final positions.
    offset = 0
    for path, row_count in spilled_row_counts.items():
        batch_positions, offset = positions.slice(offset, row_count), offset + row_count
        columns = [
            *trajectories[batch_positions["trajectory"]],
            *batch_positions,
            *pl.read_ipc(path.read_bytes()),
        ]
        writer.extend("answers", pl.DataFrame(columns))
        path.unlink()

    sizes = (
        positions.group_by("trajectory").agg(states=pl.col("step").max(), answers=pl.len()).sort("trajectory")
    )
    writer.replace_table("plan", trajectories.hstack(sizes).with_columns(job=pl.lit(job_name)))
    writer.replace_problems(
        Problem(benchmark, problem_id, fields.get("question", problem_id), fields.get("gold"))
        for (benchmark, problem_id), fields in reader.problems.items()
    )
    benchmarks = {experiment.benchmark: benchmark for experiment in experiments}
    with_gold = {name for (name, _), fields in reader.problems.items() if "gold" in fields}
    for name in (+reader.program_surplus).keys() - with_gold:
        benchmarks[name] = benchmark.model_copy(update={"grader": "program"})
        notes.add_sentence(
            "The answers are programs, so those that differ only in comments or spaces are equal."
        )
    return Job(
        name=job_name,
        benchmarks=benchmarks,
        experiments=tuple(experiments),
        mixes=infer_mixes(reader.model_counts),
    )


def _compute_positions(rows: pl.DataFrame, trajectories: pl.DataFrame) -> pl.DataFrame:
    """Validate the positions that `rows` have in their files, and return the stored ones in order."""
    labels = trajectories.select(
        "experiment", search=pl.struct("benchmark", "method", "problem", "seed").rank("dense")
    )
    rows = rows.hstack(labels[rows["trajectory"]]).with_row_index("row")
    reject_rows(
        rows.filter(pl.col("is_linked") != pl.col("is_linked").first().over("trajectory")),
        "one trajectory has both rows with an id and rows with a step. Give the files different seeds.",
    )
    parts = [
        compute_tree_positions(rows.filter("is_linked")),
        renumber_positions(rows.filter(~pl.col("is_linked"))),
    ]
    return pl.concat(parts, how="diagonal_relaxed").sort("row").drop("row")


def _add_tree_notes(positions: pl.DataFrame, experiments: list[Experiment], notes: ImportNotes) -> None:
    """Add to `notes` what the trees among `positions` lack: parents, or the order of generation."""
    if orphan_count := int(positions["has_missing_parent"].sum()):
        notes.add_sentence(
            f"The parent is missing for {format_count(orphan_count, 'answer')}, and each of those is a root. "
            "If only the surviving answers were kept, the scores are higher than those of all attempts."
        )
    is_tree = pl.Series([experiment.is_tree for experiment in experiments]).gather(positions["experiment"])
    if tree_count := positions.filter(is_tree, pl.col("generation_index").is_null())["trajectory"].n_unique():
        notes.add_sentence(
            f"The order of generation is unknown for {format_count(tree_count, 'tree')}, so the attempts are "
            "ordered by depth. To give the order, use the columns id, parent_id and step."
        )
