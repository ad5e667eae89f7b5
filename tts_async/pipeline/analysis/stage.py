"""The `analyze` stage: sends batches of problems to workers and combines their results into tables."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from hashlib import blake2b
from tempfile import TemporaryFile
from typing import IO

import anyio.to_thread
import numpy as np
import polars as pl

from tts_async.config.analysis import AnalysisSettings
from tts_async.errors import Halted
from tts_async.methods import stopping_rules
from tts_async.pipeline.analysis.batching.batch import ProblemBatch
from tts_async.pipeline.analysis.batching.executors import map_on_cores, map_on_ray
from tts_async.pipeline.analysis.batching.publish import publish_tables
from tts_async.pipeline.analysis.batching.reader import PartitionedRows, partition_rows, plan_batches
from tts_async.pipeline.analysis.batching.vector_file import VectorFile
from tts_async.pipeline.analysis.batching.worker import analyze_batch, get_result_filename, is_result_current
from tts_async.session.session import Session
from tts_async.session.stage import MissingOutput, compute_package_digest
from tts_async.store.files import is_disk_full, write_atomically


class _Interrupted(Exception):
    """The session received a signal to stop."""


class AnalysisStage:
    """The stage that writes the tables defined in `tables.py`.

    `ray_address` is the address of a Ray cluster, "local" to start one, or None to use local processes.
    """

    name = "analyze"
    tables = ()
    outputs = ("analysis/*.parquet",)

    def __init__(self, ray_address: str | None = None) -> None:
        self._ray_address = ray_address

    def compute_fingerprint(self, session: Session) -> object:
        return _compute_code_version(), session.run.compute_fingerprint()

    async def run(self, session: Session) -> list[MissingOutput]:
        await session.client.endpoints.close()  # A local model server would compete for the cores.
        await anyio.to_thread.run_sync(_BatchRunner(session, self._ray_address).run)
        return []


def _compute_code_version() -> str:
    """Return a string that changes with the code of the analysis, the stopping rules, NumPy or Polars."""
    digests = compute_package_digest(__file__), compute_package_digest(stopping_rules.__file__)
    return " ".join([*digests, np.__version__, pl.__version__])


def _compute_batch_fingerprint(settings: AnalysisSettings, *frames: pl.DataFrame) -> str:
    """Hash all inputs of a batch. Vectors need not be read, because their keys identify their content."""
    digest = blake2b((_compute_code_version() + settings.model_dump_json()).encode(), digest_size=16)
    for frame in frames:
        digest.update(frame.hash_rows().to_numpy().tobytes())
    return digest.hexdigest()


class _BatchRunner:
    """One execution of the stage. It caches each batch's result and recomputes only changed batches."""

    def __init__(self, session: Session, ray_address: str | None) -> None:
        self._session, self._ray_address = session, ray_address
        self._settings = session.job.analysis
        self._uses_vectors = self._settings.group_by == "embedding"
        self._cache_directory = session.run.analysis_directory / "batches"

    def run(self) -> None:
        analysis_directory = self._cache_directory.parent
        try:
            for directory in (analysis_directory, self._cache_directory):
                directory.mkdir(exist_ok=True)
            # The files are unnamed, so a killed process leaves nothing behind. They are not in /tmp,
            # which may be small or backed by memory.
            with (
                TemporaryFile(dir=self._cache_directory) as row_file,
                TemporaryFile(dir=self._cache_directory) as vector_file,
                suppress(_Interrupted),
            ):
                self._analyze_run(row_file, vector_file)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise Halted(
                f"Cannot write to {analysis_directory}: {error.strerror}. The analysis needs about as much "
                "free space as the run's vectors directory uses. Free some space and run the command again."
            ) from error

    def _analyze_run(self, row_file: IO[bytes], vector_file: IO[bytes]) -> None:
        """Analyse the changed batches, publish the tables, and delete the unused cache entries.

        `row_file` and `vector_file` are temporary files for the partitioned rows and the unpacked vectors.
        """
        session = self._session
        plan = plan_batches(session.run)
        batch_plans = {get_result_filename(part): part for part in plan.partition_by("batch")}
        result_paths = [self._cache_directory / filename for filename in batch_plans]
        with session.progress.track_task("Analysing", plan.height) as advance:
            load_vectors = cache(lambda: VectorFile(vector_file, self._iter_vector_parts()))
            # An uncached batch is sure to need the vectors, so unpack them while the rows are partitioned.
            needs_vectors = self._uses_vectors and not all(path.exists() for path in result_paths)
            with ThreadPoolExecutor(1) as executor:
                unpacking = executor.submit(lambda: needs_vectors and load_vectors())
                rows = partition_rows(session.run, plan, row_file, self._check_interrupted)
            unpacking.result()
            batches = self._iter_changed_batches(batch_plans, rows, load_vectors)
            if self._ray_address:
                results = map_on_ray(analyze_batch, batches, self._ray_address)
            else:
                results = map_on_cores(analyze_batch, batches, len(batch_plans))
            cached_trajectory_count = plan.height
            with closing(results):
                for filename, content in results:
                    with write_atomically(self._cache_directory / filename) as temporary_path:
                        temporary_path.write_bytes(content)
                    advance(batch_plans[filename].height)
                    cached_trajectory_count -= batch_plans[filename].height
                    self._check_interrupted()
            advance(cached_trajectory_count)
            vector_file.close()
            publish_tables(session.run, plan, rows, result_paths, row_file, self._check_interrupted)
        for stale_path in set(self._cache_directory.iterdir()).difference(result_paths):
            stale_path.unlink()

    def _iter_changed_batches(
        self,
        batch_plans: dict[str, pl.DataFrame],
        rows: PartitionedRows,
        load_vectors: Callable[[], VectorFile],
    ) -> Iterator[ProblemBatch]:
        """Yield the batches that have no current result in the cache."""
        for filename, batch_plan in batch_plans.items():
            self._check_interrupted()
            plan, answers = rows.read_batch(batch_plan)
            fingerprint = _compute_batch_fingerprint(self._settings, plan, answers)
            if is_result_current(self._cache_directory / filename, fingerprint):
                continue
            all_keys = pl.concat([answers["vector_key"], answers["reseeded_vector_key"]])
            keys = all_keys.drop_nulls().unique().sort().to_numpy()
            vectors = np.zeros((len(keys), 0), np.float32)
            if len(keys) and self._uses_vectors:
                keys, vectors = load_vectors().read_vectors(keys)
            yield ProblemBatch(fingerprint, plan, answers, keys, vectors, self._settings)

    def _iter_vector_parts(self) -> Iterator[pl.DataFrame]:
        for part in self._session.run.open_table("vectors").iter_batches():
            self._check_interrupted()
            yield part

    def _check_interrupted(self) -> None:
        if self._session.interrupted:
            raise _Interrupted
