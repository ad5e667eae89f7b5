"""Translating pydantic's validation errors into messages about a job file."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from tts_async.config.source import KeyPath

_MESSAGES_BY_ERROR_TYPE: Mapping[str, str] = {
    "missing": "This key is required. Add it.",
    "tuple_type": "This must be a list. Write it in square brackets.",
    "model_type": "This must be a table. Write it as a [section] or in { braces }.",
    "dict_type": "This must be a table. Write it as a [section] or in { braces }.",
    "string_type": "This must be a string. Write it in quotes.",
    "too_short": "The list is too short. Add an item.",
}


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name` in `choices`, or lists them all."""
    choices = list(choices)
    if matches := get_close_matches(name.lower(), choices, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Define it first."


def describe_validation_error(error: ValidationError, root_model: type[BaseModel]) -> tuple[KeyPath, str]:
    """Return the key path and a message for the first problem in `error`, which `root_model` raised.

    The message never includes the value, which may be a misplaced API key.
    """
    # A misspelt key is also reported as a missing key. Prefer the misspelling, which is the cause.
    details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    key_path = details["loc"]
    if details["type"] == "extra_forbidden":
        suggestion = suggest_name(str(key_path[-1]), _get_valid_keys(root_model, key_path[:-1]))
        return key_path, f"This key is not known. {suggestion}"
    if details["type"] == "value_error":
        return key_path, details["msg"].removeprefix("Value error, ")
    default_message = f"{details['msg'].replace('Input', 'The value', 1)}. Change it."
    return key_path, _MESSAGES_BY_ERROR_TYPE.get(details["type"], default_message)


def _get_valid_keys(model: type[BaseModel], key_path: KeyPath) -> Iterable[str]:
    """Return the field names of the table at `key_path` within `model`."""
    for part in key_path:
        if part in model.model_fields:
            model = _find_model_class(model.model_fields[str(part)].annotation) or model
    return model.model_fields


def _find_model_class(annotation: Any) -> type[BaseModel] | None:
    """Return the first pydantic model in the type `annotation`, such as `Model` in `dict[str, Model]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model_class, get_args(annotation))), None)
