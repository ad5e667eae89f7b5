"""The interface of an importer, and the helpers that importers share."""

import gzip
import json
import sqlite3
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from compression.zstd import ZstdError
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol
from zipfile import BadZipFile

import orjson

from tts_async.datasets.file_readers import MAX_ROW_LENGTH, Row
from tts_async.errors import InputError
from tts_async.utils.text import format_count

# A JSON document that contains a whole log is parsed in memory.
MAX_DOCUMENT_BYTES = 1 << 30
_HEAD_BYTES = 1 << 16


class ImportNotes:
    """The sentences that tell the user what an import left out or assumed."""

    def __init__(self) -> None:
        self._sentences: dict[str, None] = {}
        self._omitted_counts: Counter[tuple[str, str]] = Counter()

    def add_sentence(self, sentence: str) -> None:
        self._sentences[sentence] = None

    def count_omitted(self, noun: str, reason: str, count: int = 1) -> None:
        """Record that `count` items were left out. `noun` is in the singular."""
        self._omitted_counts[noun, reason] += count

    def list_sentences(self) -> list[str]:
        omissions = (
            f"Left out {format_count(count, noun)}: {reason}."
            for (noun, reason), count in self._omitted_counts.items()
            if count > 0
        )
        return [*self._sentences, *omissions]


class Importer(Protocol):
    """An adapter from one tool's files to the table format. It must not execute or unpickle anything."""

    name: str

    def recognizes_path(self, path: Path) -> bool:
        """Return whether the tool wrote the file or directory `path`. This reads at most its beginning."""
        ...

    def read_rows(self, paths: Sequence[Path], notes: ImportNotes) -> Iterator[Row]:
        """Yield a location and the fields of `table.COLUMN_ALIASES` for each answer in `paths`.

        `paths` are all the recognised paths of one import, because they can overlap and need distinct seeds.
        A row with an `id` is linked by its `parent_id`, and its `step` gives only the order of generation.
        """
        ...


class SeedAllocator:
    """Assigns seeds to trajectories, and keeps apart the files whose settings differ."""

    def __init__(self, notes: ImportNotes) -> None:
        self._notes = notes
        self._seed_counts: Counter[Hashable] = Counter()
        self._settings: dict[Hashable, list[object]] = {}

    def allocate_seed(self, *group: Hashable) -> int:
        """Return the lowest seed that `group` has not used."""
        self._seed_counts[group] += 1
        return self._seed_counts[group] - 1

    def name_setting(self, path: Path, model: str, experiment: Hashable, settings: object) -> str:
        """Return `model`, with a number if an earlier file ran it on `experiment` with other `settings`."""
        known_settings = self._settings.setdefault((model, experiment), [])
        if settings not in known_settings:
            known_settings.append(settings)
        if not (index := known_settings.index(settings)):
            return model
        name = f"{model} ({index + 1})"
        self._notes.add_sentence(f"{path} has other settings than an earlier file, so its model is {name}.")
        return name


@contextmanager
def translate_format_errors(location: object, tool_name: str) -> Iterator[None]:
    """Raise InputError, naming `location`, if the block fails to read a file of `tool_name`."""
    try:
        yield
    except (
        *(OSError, EOFError, BadZipFile, ZstdError, zlib.error, sqlite3.Error),
        *(ValueError, LookupError, TypeError, AttributeError, RecursionError),
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(
            f"{location} cannot be read as output of {tool_name}: {cause}. If the tool is still writing it, "
            "try again. Otherwise restore the file, or convert it to a table with one row per answer."
        ) from None


def open_binary(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def has_json_keys(path: Path, *keys: str) -> bool:
    """Return whether `path` is a JSON or JSONL file whose beginning contains all of `keys`."""
    if not (path.name.removesuffix(".gz").endswith((".json", ".jsonl")) and path.is_file()):
        return False
    with translate_format_errors(path, "any supported tool"), open_binary(path) as file:
        head = file.read(_HEAD_BYTES)
    return all(f'"{key}":'.encode() in head for key in keys)


def parse_json(content: str | bytes) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return json.loads(content)  # Python's encoder writes NaN and Infinity, which orjson rejects.


def read_json_document(file: IO[bytes] | gzip.GzipFile) -> Any:
    """Return the JSON value in `file`. Raises ValueError beyond MAX_DOCUMENT_BYTES."""
    content = bytearray()
    while chunk := file.read(1 << 20):
        content += chunk
        if len(content) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"a JSON document exceeds {MAX_DOCUMENT_BYTES:,} bytes")
    return parse_json(bytes(content))


def iter_json_lines(path: Path, tool_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the location and the value of each non-empty line of `path`."""
    with open_binary(path) as file:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_ROW_LENGTH), b""), 1):
            if not line.isspace():
                with translate_format_errors(location := f"{path}, line {line_number}", tool_name):
                    value = parse_json(line)
                yield location, value
