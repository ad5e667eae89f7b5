"""`manifest.json`: the settings, prompts and package versions of a run."""

import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, Field, ValidationError

from tts_async.config.endpoint import REDACTED_SWAP_COMMAND
from tts_async.config.job import Job
from tts_async.config.shard import Shard
from tts_async.errors import InputError
from tts_async.store.files import CorruptFileError, replace_file
from tts_async.store.schemas import FORMAT_VERSION

MANIFEST_FILE = "manifest.json"
# No other file records the sampling settings, so a run cannot resume without its manifest.
BACKUP_FILE = "manifest.spare.json"
_RECORDED_PACKAGES = ("tts-async", "sympy", "numpy", "polars", "pyarrow", "scikit-learn", "scipy")


@cache
def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES}


class ModelObservations(BaseModel):
    """Facts about a model that were learned from its responses."""

    served: dict[str, str] = Field(default_factory=dict)  # The model name that each host reported.
    unset: list[str] = Field(default_factory=list)  # Sampling settings left at the server's defaults.
    overrun: float = 1.0  # The multiplier for reservations, relative to the cost at the token cap.


class SuspectFilter(BaseModel):
    """A filter for generation calls that a guard has flagged, and that have not been retired yet."""

    drawn: str  # The model that answered the calls.
    since: float  # The Unix time from which calls match.
    equal: dict[str, str] = Field(default_factory=dict)  # Required values of other columns.


class Manifest(BaseModel):
    """The settings that a run was generated with. Credentials are redacted when it is saved."""

    format_version: int = FORMAT_VERSION
    # The latest job, merged with the models, benchmarks and experiments of earlier jobs in this directory.
    job: Job
    # Templates by name. Those that belong to one named experiment are under `experiment/name`.
    prompts: dict[str, str] = Field(default_factory=dict)
    # Source digests of custom methods and policies, from the `plugins` package.
    sources: dict[str, str] = Field(default_factory=dict)
    # `states` of each experiment whose mix depends on its length. Kept if the experiment leaves the job.
    lengths: dict[str, int] = Field(default_factory=dict)
    # SHA-256 of each benchmark's problems as loaded.
    data_hashes: dict[str, str] = Field(default_factory=dict)
    # The shards that this directory contains. Empty if it contains the whole job.
    shards: list[Shard] = Field(default_factory=list)
    # The spend when this directory became a shard. Other shards copied from the same run share those calls.
    usd_before_shards: float = 0.0
    versions: dict[str, str] = Field(default_factory=_get_versions)
    simulated: bool = False
    imported_from: str | None = None
    import_notes: list[str] = Field(default_factory=list)  # What the import left out or assumed.
    observed: dict[str, ModelObservations] = Field(default_factory=dict)  # By model name.
    suspects: list[SuspectFilter] = Field(default_factory=list)

    @property
    def budget_usd(self) -> float | None:
        """This directory's spending limit. Each shard gets an equal share of the job's remaining budget."""
        total_usd, spent_usd = self.job.budget_usd, self.usd_before_shards
        if not (total_usd and self.shards):
            return total_usd
        share_usd = (total_usd - spent_usd) * len(self.shards) / self.shards[0].total
        return min(total_usd, spent_usd + share_usd)

    def save(self, run_directory: Path) -> None:
        """Write the manifest and its backup to `run_directory`, with credentials redacted."""
        content = self.model_copy(update={"job": self.job.redact_secrets()}).model_dump_json(indent=2)
        for name in (MANIFEST_FILE, BACKUP_FILE):
            replace_file(run_directory / name, content.encode())


def read_raw_manifest(run_directory: Path) -> dict[str, Any]:
    """Return the parsed JSON of the manifest in `run_directory`, without validating or upgrading it."""
    path = run_directory / MANIFEST_FILE
    if not is_run_directory(run_directory):
        raise InputError(
            f"{run_directory} is not a run directory: it has no {MANIFEST_FILE}. Runs are in runs/<job name>."
        )
    try:
        raw_manifest: dict[str, Any] = orjson.loads(path.read_bytes())
        if raw_manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"{run_directory} was written by a newer tts-async. Upgrade to open it.")
    except FileNotFoundError, orjson.JSONDecodeError, KeyError, TypeError:
        raise _create_corruption_error(run_directory) from None
    return raw_manifest


def parse_manifest(raw_manifest: dict[str, Any], run_directory: Path) -> Manifest:
    """Validate `raw_manifest`. Raises CorruptFileError, naming the file in `run_directory`."""
    try:
        manifest = Manifest.model_validate(raw_manifest)
    except ValidationError:
        raise _create_corruption_error(run_directory) from None
    if "local_embedder" not in manifest.job.analysis.model_fields_set:
        # The run predates this setting, when MiniLM was the only local embedder.
        analysis = manifest.job.analysis.model_copy(update={"local_embedder": "minilm"})
        manifest.job = manifest.job.model_copy(update={"analysis": analysis})
    for name, endpoint in manifest.job.endpoints.items():
        if isinstance(endpoint.swap, tuple):  # A manifest is untrusted, so its command must never run.
            manifest.job.endpoints[name] = endpoint.model_copy(update={"swap": REDACTED_SWAP_COMMAND})
    return manifest


def is_run_directory(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file() or (directory / BACKUP_FILE).is_file()


def _create_corruption_error(run_directory: Path) -> CorruptFileError:
    backup_path = run_directory / BACKUP_FILE
    fix = f"Copy {backup_path} over it." if backup_path.exists() else "Restore it from a backup."
    return CorruptFileError(run_directory / MANIFEST_FILE, fix)
