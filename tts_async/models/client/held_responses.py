"""Keeps a truncated response on disk while `pool.reasoning` waits to classify it, in case of a kill."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from tts_async.models.client.budget import Reservation
from tts_async.models.client.call import Call
from tts_async.models.types import Completion
from tts_async.store.files import replace_file
from tts_async.utils.hashing import stable_hash

HELD_DIRECTORY = "held"


class HeldResponse(NamedTuple):
    completion: Completion
    reservation: Reservation | None  # The one that the earlier session made, and then wrote off.


class HeldResponses:
    """The responses that have arrived but are not yet in `calls`, with one file each under `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory / HELD_DIRECTORY
        self._keys = {path.stem for path in self._directory.glob("*.json")}

    def save_response(self, call: Call, completion: Completion) -> None:
        record = {
            "request": _hash_request(call),
            "reservation": call.reservation,
            "completion": asdict(completion),
        }
        with suppress(OSError):  # Storing the call reports a full disk.
            self._directory.mkdir(exist_ok=True)
            replace_file(self._get_path(call), json.dumps(record).encode(), durable=False)
            self._keys.add(str(call.request.key))

    def load_response(self, call: Call) -> HeldResponse | None:
        """Return the response to `call` that an earlier session saved, or None."""
        if not self._keys or str(call.request.key) not in self._keys:
            return None
        call.render_messages()
        # A damaged file is treated like a call that was still in flight.
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._get_path(call).read_text())
            if record["request"] == _hash_request(call):
                fields: dict[str, Any] = record["completion"]
                for name in ("tool_calls", "adaptations", "unset_settings"):  # JSON has no tuples.
                    fields[name] = tuple(fields.get(name, ()))
                reservation = Reservation(*record["reservation"]) if record["reservation"] else None
                return HeldResponse(Completion(**fields), reservation)
        return None

    def delete_response(self, call: Call) -> None:
        if self._keys and (key := str(call.request.key)) in self._keys:
            self._keys.remove(key)
            with suppress(OSError):
                self._get_path(call).unlink()
                self._directory.rmdir()  # This succeeds only for the last file.

    def _get_path(self, call: Call) -> Path:
        return self._directory / f"{call.request.key}.json"


def _hash_request(call: Call) -> int:
    """Return a hash of the rendered prompt and the settings of `call`."""
    return stable_hash(call.prompt_checksum, call.model.model_dump_json(exclude={"usd_per_million"}))
