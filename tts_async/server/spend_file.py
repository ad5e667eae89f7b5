"""The file that carries a server's spend, budget and overrun factors across restarts.

A run reads these from its stored calls and reservations, but a server stores no calls by default.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import anyio
import orjson
from anyio import to_thread
from pydantic import BaseModel, NonNegativeFloat, ValidationError

from tts_async.config.endpoint import Model
from tts_async.errors import InputError
from tts_async.models.client.budget import Budget, RowSink
from tts_async.store.files import replace_file, translate_write_error
from tts_async.store.manifest import is_run_directory
from tts_async.store.writer import SYNC_SECONDS, hold_lock
from tts_async.utils.hashing import stable_hash

SPEND_FILE_NAME = "spend.json"
# The file is padded so that it never shrinks, and it fits in a disk sector, so one write replaces all of it.
_BASE_BYTES = 160
_BYTES_PER_OVERRUN = 48


class _SpendRecord(BaseModel):
    usd: NonNegativeFloat
    unconfirmed_usd: NonNegativeFloat
    budget_usd: NonNegativeFloat | None
    overruns: dict[str, NonNegativeFloat] = {}


class SpendFile:
    """The spend file at `path`. If `limit_usd` is None, the stored limit applies."""

    def __init__(self, path: Path, limit_usd: float | None) -> None:
        record = _SpendRecord(usd=0, unconfirmed_usd=0, budget_usd=None)
        try:
            with suppress(FileNotFoundError):
                record = _SpendRecord.model_validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(
                f"{path} is damaged, so this server's spend is unknown. Restore the file, or write the spend "
                'into it: {"usd": 1.5, "unconfirmed_usd": 0, "budget_usd": null}'
            ) from None
        self.limit_usd = record.budget_usd if limit_usd is None else limit_usd
        self._path = path
        self._overrun_factors = record.overruns
        self._spent_usd, self._unconfirmed_usd = record.usd, record.unconfirmed_usd
        replace_file(path, self._encode_record())
        self._descriptor = os.open(path, os.O_WRONLY)

    def create_budget(self, sink: RowSink) -> Budget:
        """Return a budget that starts from the stored amounts, and saves every change to this file."""
        return Budget(
            self.limit_usd, sink, self._spent_usd, self._unconfirmed_usd, on_change=self._save_amounts
        )

    def get_overrun_factors(self, models: Mapping[str, Model]) -> dict[str, float]:
        """Return the saved overrun factors of the `models` whose price and `max_tokens` are unchanged."""
        factors = {
            name: self._overrun_factors.get(_hash_pricing(name, model)) for name, model in models.items()
        }
        return {name: factor for name, factor in factors.items() if factor}

    def record_overrun(self, name: str, model: Model, factor: float) -> None:
        """Save the overrun `factor` of the model `name`, so that it still applies after a restart."""
        self._overrun_factors[_hash_pricing(name, model)] = factor
        with suppress(OSError):
            os.pwrite(self._descriptor, self._encode_record(), 0)

    async def sync_periodically(self) -> None:
        while True:
            await anyio.sleep(SYNC_SECONDS)
            with suppress(OSError):
                await to_thread.run_sync(os.fsync, self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)
        with suppress(OSError):
            replace_file(self._path, self._encode_record())

    def _save_amounts(self, budget: Budget) -> None:
        self._spent_usd = budget.spent_usd
        # Open reservations are saved as unconfirmed, so that they count as spent after a kill.
        self._unconfirmed_usd = budget.unconfirmed_usd + max(0.0, budget.reserved_usd)
        try:
            os.pwrite(self._descriptor, self._encode_record(), 0)
        except OSError as error:
            raise translate_write_error(self._path.parent, error) from error

    def _encode_record(self) -> bytes:
        record: dict[str, object] = {
            "usd": self._spent_usd,
            "unconfirmed_usd": self._unconfirmed_usd,
            "budget_usd": self.limit_usd,
        }
        if self._overrun_factors:
            record["overruns"] = self._overrun_factors
        return (
            orjson.dumps(record).ljust(_BASE_BYTES + _BYTES_PER_OVERRUN * len(self._overrun_factors)) + b"\n"
        )


def _hash_pricing(name: str, model: Model) -> str:
    """Return the key of a model's overrun factor. It changes with the model's price or `max_tokens`."""
    price = model.usd_per_million
    return f"{stable_hash(name, model.name, model.max_tokens, price and price.model_dump()):016x}"


@contextmanager
def open_spend_file(directory: Path, limit_usd: float | None) -> Iterator[SpendFile]:
    """Lock `directory` against other servers, and yield its spend file."""
    path = directory / SPEND_FILE_NAME
    if is_run_directory(directory) and not path.exists():
        raise InputError(
            f"{directory} contains a run without a server's {SPEND_FILE_NAME}. "
            "Choose another directory with --out."
        )
    with hold_lock(directory, "serve"):
        try:
            spend_file = SpendFile(path, limit_usd)
        except OSError as error:
            raise translate_write_error(directory, error) from error
        with closing(spend_file):
            yield spend_file
