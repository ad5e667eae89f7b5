"""`--set KEY=VALUE`: overriding single settings of a job."""

import copy
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from tts_async.errors import InputError

# One part of a key: a bare, double-quoted or single-quoted name, or a list index. Each is a group.
_KEY_PART = re.compile(r"""(?:^|\.)(?:([\w-]+)|"([^"]*)"|'([^']*)')|\[(\d{1,9})\]""")


def apply_overrides(mapping: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Return a copy of `mapping` with each `KEY=VALUE` of `assignments` applied. Raises InputError.

    KEY is a dotted TOML key that may index a list, such as `experiments[0].states`. VALUE is a TOML value, or
    else a string. The caller validates the result.
    """
    result = copy.deepcopy(dict(mapping))
    for assignment in assignments:
        key, separator, text = (part.strip() for part in assignment.partition("="))
        is_valid_key = key and not _KEY_PART.sub("", key)  # It consists only of key parts.
        if not (separator and is_valid_key):
            raise InputError(f"--set {key}: Write KEY=VALUE, such as models.oss.temperature=0.6.")
        path = [int(index) if index else "".join(names) for *names, index in _KEY_PART.findall(key)]
        container: Any = result
        for part in path[:-1]:
            _check_key_part(container, part, key)
            container = container[part] if isinstance(part, int) else container.setdefault(part, {})
        _check_key_part(container, path[-1], key)
        container[path[-1]] = _parse_value(text, key)
    return result


def _check_key_part(container: object, part: str | int, key: str) -> None:
    """Raise InputError unless `part`, which belongs to `key`, can select an item of `container`."""
    if isinstance(container, list):
        if not (isinstance(part, int) and part < len(container)):
            raise InputError(
                f"--set {key}: The list has {len(container)} items. Select one by its index from 0, "
                "as in experiments[0].states."
            )
    elif isinstance(part, int):
        raise InputError(f"--set {key}: The job file has no list before [{part}]. Set the whole value.")
    elif not isinstance(container, dict):
        raise InputError(f"--set {key}: The value before .{part} is not a table. Set the whole value.")


def _parse_value(text: str, key: str) -> object:
    """Return `text` as a TOML value. A shell removes quotes, so other text is a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError, RecursionError:
        if text.startswith(("[", "{")):
            raise InputError(
                f'--set {key}: The value is not valid TOML. Quote its strings, as in \'["a", "b"]\'.'
            ) from None
        return text
