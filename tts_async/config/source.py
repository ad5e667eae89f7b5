"""Merging a job's mapping and the files that it includes into one table, tracking the source of each key."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, time
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from tts_async import plugins
from tts_async.config import inline
from tts_async.errors import InputError
from tts_async.methods.stored import STORED_METHOD
from tts_async.utils.text import decode_text

MAX_FILE_BYTES = 1 << 20
MAX_FILE_COUNT = 100
# A job that has no file gets the name, and so the run directory, that job.toml would have.
DEFAULT_JOB_NAME = "job"

# The location of a value in a job, such as ("experiments", 0, "parents").
type KeyPath = tuple[str | int, ...]


class ExperimentTable(NamedTuple):
    """An unvalidated `[[experiments]]` table, with its location."""

    file: Path | None
    position: int  # Its index among the experiments of `file`.
    content: Any

    @property
    def is_fork(self) -> bool:
        return isinstance(self.content, dict) and "fork" in self.content


@dataclass
class JobSource:
    """The unvalidated content of a job and of the files that it includes.

    In every field and parameter, a file of None stands for a mapping that was passed from Python.
    """

    file: Path | None
    settings: dict[str, Any] = field(default_factory=dict)  # Everything except [[experiments]].
    experiments: list[ExperimentTable] = field(default_factory=list)
    _loaded_files: list[Path] = field(default_factory=list)
    _files_by_key: dict[KeyPath, Path | None] = field(default_factory=dict)

    def create_error(self, key_path: KeyPath, message: str, file: Path | None = None) -> InputError:
        """Return an error for `key_path`. `file` defaults to the file that set the key or its parent."""
        parent_paths = (key_path[:end] for end in range(len(key_path), 0, -1))
        parent_files = (self._files_by_key[path] for path in parent_paths if path in self._files_by_key)
        return _create_error(file or next(parent_files, self.file), key_path, message)

    def merge_mapping(self, mapping: Mapping[str, Any], file: Path | None) -> None:
        """Merge in the files that `mapping` includes, and then `mapping`, which was read from `file`."""
        if file:
            self._loaded_files.append(file.resolve())
        settings = _copy_as_toml_types(mapping, (), file)
        for name, table in _get_tables(settings, "benchmarks").items():
            if "problems" in table:  # Inline problems, which are now the path of a file.
                if "path" in table or "builtin" in table:
                    message = "Give only one of problems, path and builtin."
                    raise _create_error(file, ("benchmarks", name, "problems"), message)
                table["path"] = table.pop("problems")
        directory = file.parent if file else Path()
        includes = settings.pop("include", [])
        for name in includes if isinstance(includes, list) else [includes]:
            if not isinstance(name, str) or not (directory / name).is_file():
                base = "the including file" if file else "the working directory"
                raise _create_error(
                    file, ("include",), f"There is no file {name!r}. Paths are relative to {base}."
                )
            self._include_file(directory / name)
        experiments = settings.pop("experiments", [])
        if not isinstance(experiments, list):
            message = "This must be a list of tables. In TOML, write [[experiments]] with double brackets."
            raise _create_error(file, ("experiments",), message)
        self.experiments += [ExperimentTable(file, index, table) for index, table in enumerate(experiments)]
        _resolve_paths(settings, experiments, file.resolve().parent if file else Path.cwd())
        self._merge_table(self.settings, settings, (), file)

    def _include_file(self, file: Path) -> None:
        """Merge in `file`, unless it has been merged already."""
        if file.resolve() in self._loaded_files:
            return
        if len(self._loaded_files) == MAX_FILE_COUNT:
            raise InputError(
                f"{self.file or DEFAULT_JOB_NAME} includes more than {MAX_FILE_COUNT} files. "
                "Combine some of them."
            )
        self.merge_mapping(read_toml(file), file)

    def _merge_table(
        self, target: dict[str, Any], table: dict[str, Any], key_path: KeyPath, file: Path | None
    ) -> None:
        """Merge `table` into `target` recursively, and record `file` as the source of each key."""
        for key, value in table.items():
            self._files_by_key[*key_path, key] = file
            if isinstance(value, dict):
                if not isinstance(target.get(key), dict):
                    target[key] = {}
                self._merge_table(target[key], value, (*key_path, key), file)
            else:
                target[key] = value


def read_source(mapping: Mapping[str, Any], file: Path | None) -> JobSource:
    """Merge `mapping`, which was read from `file`, with the files that it includes."""
    source = JobSource(file)
    try:
        source.merge_mapping(mapping, file)
    except RecursionError:
        raise _create_nesting_error(file) from None
    return source


def read_toml(file: Path) -> dict[str, Any]:
    """Parse the job file `file`, without validating it or reading its includes."""
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{file} is over 1 MB, too large for a job. Put problems in a separate file.")
        return tomllib.loads(decode_text(file.read_bytes(), file))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Name a job file; `tts-async init` writes one.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML: {error}. Correct that line.") from None
    except RecursionError:
        raise _create_nesting_error(file) from None


def _create_error(file: Path | None, key_path: KeyPath, message: str) -> InputError:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path).lstrip(".")
    return InputError(f"{file or DEFAULT_JOB_NAME}: {key}: {message}")


def _create_nesting_error(file: Path | None) -> InputError:
    return InputError(f"{file or DEFAULT_JOB_NAME} nests its tables or lists too deeply. Flatten them.")


def _save_inline_value(value: Any, key_path: KeyPath) -> str | None:
    """If `value` is inline prompts, problems or code, save it and return the path that replaces it."""
    match key_path:
        case ("prompts",) | ("experiments", int(), "prompts") if isinstance(value, Mapping):
            return inline.save_prompts(value)
        case ("benchmarks", _, "problems"):
            return inline.save_problems(value)
        case ("benchmarks", _, "grader") | ("mixes", _, "policy") | ("experiments", _, "method", *_):
            is_data = isinstance(value, str | list | tuple | os.PathLike | Real | Mapping | None)
            return None if is_data else inline.save_definition(value)
    return None


def _copy_as_toml_types(value: Any, key_path: KeyPath, file: Path | None) -> Any:
    """Return a deep copy of `value` that has only None and the types that a TOML parser returns.

    Settings are hashed into request keys and stored as JSON, so a `Path`, a tuple or a NumPy number must give
    the same job as its TOML equivalent. Inline code, prompts and problems are replaced by the paths of
    files. Raise InputError for a value that has no equivalent.
    """
    try:
        if path := _save_inline_value(value, key_path):
            return path
    except InputError as error:
        raise _create_error(file, key_path, str(error)) from None
    match value:
        case None | str() | bool() | date() | time():
            return value
        case Integral():
            return int(value)
        case Real():
            return float(value)
        case os.PathLike():
            return os.fsdecode(value)
        case list() | tuple() | range():
            return [_copy_as_toml_types(item, (*key_path, index), file) for index, item in enumerate(value)]
        case Mapping():
            for key in value:
                if not isinstance(key, str):
                    raise _create_error(
                        file, (*key_path, repr(key)), "A key must be a string. Write it in quotes."
                    )
            return {key: _copy_as_toml_types(item, (*key_path, key), file) for key, item in value.items()}
    message = f"A value of type {type(value).__name__} is not supported. Use a string, number, list or dict."
    raise _create_error(file, key_path, message)


def _get_tables(settings: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    """Return the tables `[key.NAME]` by name. Other values are skipped here, and rejected by validation."""
    tables = settings[key] if isinstance(settings.get(key), dict) else {}
    return {name: table for name, table in tables.items() if isinstance(table, dict)}


def _resolve_paths(settings: dict[str, Any], experiments: list[Any], base_directory: Path) -> None:
    """Make the paths in `settings` and `experiments` absolute, in place, relative to `base_directory`."""

    def make_absolute(value: Any, key: str) -> Any:
        """Return the path or paths `value` of `key` as absolute. URLs and built-in names are unchanged."""
        if isinstance(value, list):
            return [make_absolute(item, key) for item in value]
        if not isinstance(value, str) or "://" in value:
            return value
        is_builtin_name = key in ("grader", "policy", "method") and not plugins.is_custom(value)
        return value if is_builtin_name else str(base_directory / Path(value).expanduser())

    def resolve_paths_in_tables(tables: Iterable[Any], *keys: str) -> None:
        """In each of `tables`, replace the paths under `keys` with absolute ones."""
        for table, key in product(tables, keys):
            if isinstance(table, dict) and key in table:
                table[key] = make_absolute(table[key], key)

    resolve_paths_in_tables([settings], "prompts")
    resolve_paths_in_tables(_get_tables(settings, "benchmarks").values(), "path", "grader")
    resolve_paths_in_tables(_get_tables(settings, "mixes").values(), "policy")
    resolve_paths_in_tables(experiments, "method", "prompts")
    for table in experiments:
        if isinstance(table, dict) and table.get("method") in (STORED_METHOD, [STORED_METHOD]):
            resolve_paths_in_tables([table.get("options")], "run")
    for table in _get_tables(settings, "endpoints").values():
        match table:
            case {"swap": [str(program), *arguments]} if "/" in program:  # A bare name is looked up in PATH.
                table["swap"] = [make_absolute(program, "swap"), *arguments]
