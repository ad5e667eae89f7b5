"""Resolves a job's reference to a method, mixing policy or grader: a built-in name, or `file.py:name`."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import cast

from tts_async.errors import InputError
from tts_async.plugins.credentials import find_secrets_in_file
from tts_async.utils.hashing import stable_hash
from tts_async.utils.redaction import redact_text


def is_custom(reference: str) -> bool:
    return ".py:" in reference


def get_short_name(reference: str) -> str:
    """Return `reference` without its file. Tables and keys use this, so that the file can be moved."""
    return reference.rpartition(":")[2]


def get_file_path(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def resolve_reference[T](reference: str, builtins: Mapping[str, T], kind: str) -> T:
    """Return the object that `reference` names, importing its file unless it is one of `builtins`.

    `kind`, such as "method", describes the object in error messages.
    """
    if reference in builtins:
        return builtins[reference]
    if not is_custom(reference):
        raise InputError(
            f"There is no {kind} {reference!r}. "
            f'Choose one of {", ".join(builtins)}, or refer to a custom one as "file.py:name".'
        )
    file, name = get_file_path(reference), get_short_name(reference)
    module = _import_file(file)
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {kind} {name!r}. Check the name after the colon.")
    return cast(T, getattr(module, name))


def describe_exception(error: BaseException, reference: str) -> str:
    """Return a message for `error` with its line in the file of `reference`, and credentials redacted."""
    file = str(get_file_path(reference))
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    location = f"{file}, line {lines[-1]}" if lines else reference
    return redact_text(f"{location}: {type(error).__name__}: {error}", find_secrets_in_file(Path(file)))


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise InputError(f"{file} does not exist. Paths in a job are relative to the job file.")
    return _execute_module(file, file.read_bytes())


@cache  # `source` is part of the key, so that a notebook picks up an edited file.
def _execute_module(file: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"tts_async_own_{stable_hash(str(file))}", file)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(source, file, "exec"), module.__dict__)
    except Exception as error:
        message = describe_exception(error, f"{file}:")
        raise InputError(f"{message}\nCorrect the file and run again.") from error
    return module
