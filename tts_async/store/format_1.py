"""The changes from format 1 to format 2, which `migration` applies.

Format 2 removes N from the variant of `parallel`, separates all thinking from the text, and keeps credentials
and custom code out of the manifest. Rows keep their keys, which paid summaries depend on.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from tts_async import plugins
from tts_async.config.job import Experiment, Job
from tts_async.messages import THINKING_MARKER_PATTERN, split_thinking
from tts_async.store import layout
from tts_async.store.files import replace_file
from tts_async.store.manifest import parse_manifest
from tts_async.store.schemas import TRAJECTORY_COLUMNS
from tts_async.store.snapshot import Snapshot
from tts_async.utils.hashing import compute_call_key, compute_trajectory_key
from tts_async.utils.redaction import redact_text

# The renamed variants. It exists until the migration is complete, because upgraded rows no longer show them.
RENAMES_FILE = "migration.parquet"
_TABLES_WITH_SLOTS = ("answers", "calls", "failures")
_RESPONSE_DTYPE = pl.Struct({"text": pl.String, "thinking": pl.String})


class Format1Upgrade:
    """The upgrade of a run that is in format 1, or whose migration from format 1 is unfinished."""

    def __init__(self, directory: Path, raw_manifest: dict[str, Any]) -> None:
        self.directory, self._raw_manifest = directory, raw_manifest
        is_upgraded = raw_manifest["format_version"] != 1
        self.upgraded_manifest = raw_manifest if is_upgraded else _upgrade_manifest(raw_manifest, directory)

    def prepare_directory(self) -> None:
        """Do the steps that need the format 1 manifest: store the renames, and redact its credentials."""
        if self._raw_manifest["format_version"] == 1:
            renames = self.renames.to_arrow()
            layout.write_file(self.directory / RENAMES_FILE, renames.schema, [renames])
            secrets = _parse_job(self._raw_manifest, self.directory).find_secrets()
            _redact_files(self.directory, secrets, self._raw_manifest["sources"])

    def upgrade_rows(self, name: str, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Return `rows` of table `name`, which have all current columns, upgraded but with the same keys."""
        if name in ("answers", "calls"):
            response = pl.struct("text", "thinking").map_batches(
                _split_responses, _RESPONSE_DTYPE, is_elementwise=True
            )
            rows = rows.with_columns(response=response).drop("text", "thinking").unnest("response")
        if name in (*_TABLES_WITH_SLOTS, "plan"):
            rows = rows.join(self.renames.lazy(), on=TRAJECTORY_COLUMNS, how="left", maintain_order="left")
            rows = rows.with_columns(variant=pl.coalesce("new_variant", "variant"))
        if name in _TABLES_WITH_SLOTS:
            rows = rows.with_columns(pl.col("slot") + pl.col("first_slot").fill_null(0))
        if name == "plan" and not self.upgraded_manifest["imported_from"]:
            rows = rows.with_columns(population=pl.col("answers") // pl.col("states"))
        if name == "embedded":
            rows = rows.with_columns(pl.col("recipe").fill_null(pl.lit(self._read_recipe(), pl.Int64)))
        return rows

    @cached_property
    def renames(self) -> pl.DataFrame:
        """One row per trajectory whose variant changes, with its `new_variant` and `first_slot`.

        When several sizes of `parallel` become one trajectory, their slots are numbered consecutively.
        """
        with suppress(FileNotFoundError):
            return pl.read_parquet((self.directory / RENAMES_FILE).read_bytes())
        job = _parse_job(self._raw_manifest, self.directory)
        scans = {
            name: Snapshot.from_run(self.directory, name).scan().select(TRAJECTORY_COLUMNS)
            for name in (*_TABLES_WITH_SLOTS, "plan")
        }
        trajectories = pl.concat(scans.values()).drop_nulls().unique().collect(engine="streaming")
        renamed = self._add_new_variants(trajectories, job)
        ranked = _rank_sizes(renamed, scans["plan"], scans["calls"])
        unchanged_columns = [column for column in TRAJECTORY_COLUMNS if column != "variant"]
        first_slot = pl.col("size").cum_sum().over(unchanged_columns) - pl.col("size")
        return (
            ranked.with_columns(first_slot=first_slot)
            .filter(pl.col("new_variant") != pl.col("variant"))
            .drop("size")
        )

    def _add_new_variants(self, trajectories: pl.DataFrame, job: Job) -> pl.DataFrame:
        """Return `trajectories` of `job` with their `new_variant`, and the `size` N of those that merge.

        A `parallel` trajectory loses its variant "N=...". Any other variant loses only its credentials.
        """
        length_dependent_mixes = [name for name in job.mixes if job.depends_on_length(name)]
        is_extensible = (pl.col("method") == "parallel") & ~pl.col("model").is_in(length_dependent_mixes)
        is_extensible &= pl.lit(not self._raw_manifest["imported_from"])
        redacted_variants = {
            variant: redact_text(variant, job.find_secrets()) for variant in trajectories["variant"].unique()
        }
        for experiment in job.experiments:
            redacted_variants[experiment.format_variant(experiment.options)] = experiment.variant
        redacted_variant = pl.col("variant").replace(redacted_variants)
        population = pl.col("variant").str.extract(r"^N=(\d+)$").cast(pl.Int32).fill_null(1)
        return trajectories.with_columns(
            new_variant=pl.when(is_extensible).then(pl.lit("")).otherwise(redacted_variant),
            size=pl.when(is_extensible).then(population).otherwise(0),
        )

    def _read_recipe(self) -> int | None:
        """Return `recipe`, the hash of the embedding settings. Format 1 stored it per run, not per row."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int(orjson.loads((self.directory / "embedded.json").read_bytes())["recipe"])
        return None


def _rank_sizes(trajectories: pl.DataFrame, plan: pl.LazyFrame, calls: pl.LazyFrame) -> pl.DataFrame:
    """Return `trajectories` in the order in which the sizes of `parallel` get their slots.

    A single sample already has the variant "" and cannot be renamed, so it keeps the first slot. Next come
    the sizes that are still in `plan`, those with the most `calls` first.
    """
    planned = plan.unique().collect().with_columns(is_planned=True)
    call_counts = calls.group_by(TRAJECTORY_COLUMNS).agg(call_count=pl.len().cast(pl.Int64)).collect()
    return (
        trajectories.join(planned, on=TRAJECTORY_COLUMNS, how="left")
        .join(call_counts, on=TRAJECTORY_COLUMNS, how="left")
        .sort(
            pl.col("variant") != "",
            pl.col("is_planned").is_null(),
            -pl.col("call_count").fill_null(0),
            -pl.col("size"),
        )
        .drop("is_planned", "call_count")
    )


def _split_responses(responses: pl.Series) -> pl.Series:
    """Move any thinking in the `text` field of `responses` to the `thinking` field."""
    texts, thinking = responses.struct.unnest().get_columns()
    if (indices := texts.str.contains(THINKING_MARKER_PATTERN).arg_true()).len():
        pairs = [split_thinking(texts[index], thinking[index] or "") for index in indices]
        texts = texts.clone().scatter(indices, [text for text, _ in pairs])
        thinking = thinking.clone().scatter(indices, [thought for _, thought in pairs])
    return pl.DataFrame([texts, thinking]).to_struct()


def rekey_calls(original: pl.DataFrame, calls: pl.DataFrame, answered_keys: pl.Series) -> pl.DataFrame:
    """Return the upgraded `calls`, with new keys for the renamed samples that are not in `answered_keys`.

    A kill prevented their answers from being stored, and a resume will look them up under the new key.
    `original` contains the same calls before the upgrade.
    """
    is_renamed = (calls["variant"] != original["variant"]) & (calls["method"] == "parallel")
    mask = (is_renamed & ~calls["key"].is_in(answered_keys.implode())).fill_null(False)
    if not mask.any():
        return calls
    positions = calls.filter(mask).select(*TRAJECTORY_COLUMNS, "step", "slot", "call").rows()
    keys = [
        compute_call_key(compute_trajectory_key(*trajectory), step, slot, call)
        for *trajectory, step, slot, call in positions
    ]
    return calls.with_columns(calls["key"].clone().scatter(mask.arg_true(), keys))


def _parse_job(raw_manifest: dict[str, Any], directory: Path) -> Job:
    return parse_manifest(raw_manifest | {"sources": {}}, directory).job


def _upgrade_manifest(raw_manifest: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the format 1 `raw_manifest` in format 2: without credentials, and with digests for its code."""
    job = _parse_job(raw_manifest, directory)
    sources: dict[str, str] = raw_manifest["sources"]
    experiments = _upgrade_experiments(job, sources, is_imported=bool(raw_manifest["imported_from"]))
    # Format 1 left top_k, min_p and penalties at the server's defaults.
    models = {
        name: model.model_copy(update={"neutral_sampling": False}) for name, model in job.models.items()
    }
    upgraded_job = job.model_copy(update={"experiments": experiments, "models": models})
    return raw_manifest | {
        "format_version": 2,
        "job": upgraded_job.redact_secrets().model_dump(mode="json"),
        "sources": _digest_sources(job, sources),
    }


def _upgrade_experiments(
    job: Job, sources: Mapping[str, str], *, is_imported: bool
) -> tuple[Experiment, ...]:
    """Return the experiments of `job` with the fields that format 2 derives from a method or its source."""
    experiments: dict[tuple[str, ...], Experiment] = {}
    # The sizes of `parallel` now share one label, so the largest comes last and replaces the others.
    for old in sorted(job.experiments, key=lambda item: item.population if item.method == "parallel" else 0):
        independent = old.method == "parallel" and old.states == 1
        own_output = old.method in ("parallel", "tree_of_thoughts")
        if plugins.is_custom(old.method):
            own_output = plugins.may_define_output(sources.get(f"method {old.method_name}", ""))
        extensible = independent and not job.depends_on_length(old.model) and not is_imported
        new = old.model_copy(
            update={"independent": independent, "own_output": own_output, "extensible": extensible}
        )
        seeds = max(new.seeds, experiments.get(new.label, new).seeds)
        experiments[new.label] = new.model_copy(update={"seeds": seeds})
    return tuple(experiments.values())


def _digest_sources(job: Job, sources: Mapping[str, str]) -> dict[str, str]:
    """Return a digest for each of `sources`, keyed by "method NAME", "start of NAME" or "policy of MIX"."""
    policy_names = {
        f"policy of {name}": plugins.get_short_name(mix.policy or "") for name, mix in job.mixes.items()
    }
    digests = {}
    for key, code in sources.items():
        definition_name = "start" if key.startswith("start of ") else key.rpartition(" ")[2]
        digests[key] = plugins.compute_partial_digest(code, policy_names.get(key, definition_name))
    return digests


def _redact_files(directory: Path, secrets: set[str], sources: Mapping[str, str]) -> None:
    """Redact `secrets`, and the credentials in `sources`, from the files to which format 1 wrote them."""
    secrets |= {secret for code in sources.values() for secret in plugins.find_secrets_in_code(code)}
    for name in ("log.jsonl", "status.json", "report.html"):
        if secrets and (path := directory / name).exists():
            replace_file(path, redact_text(path.read_text("utf-8", "replace"), secrets).encode())
