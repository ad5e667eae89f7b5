"""Code, prompts and problems that a job contains, instead of naming their files.

Each is saved in the user's state directory under a hash of its content, and the job gets that path. The rest
of the program therefore reads only files.
"""

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from math import isnan
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from platformdirs import user_state_path

from tts_async.errors import InputError
from tts_async.plugins.extraction import extract_module_source


def save_definition(definition: Any) -> str:
    """Save the class or function `definition` with all that it uses, and return its `file.py:name`."""
    source = extract_module_source(definition)
    filename = f"{definition.__name__}.py"
    return f"{_save_files({filename: source}) / filename}:{definition.__name__}"


def save_prompts(templates: Mapping[Any, Any]) -> str:
    """Save `templates`, which are keyed by prompt name, and return their directory."""
    for name, text in templates.items():
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name) and isinstance(text, str)):
            raise InputError(f"{name!r} must be a name of letters, digits, _ and -, with a string value.")
    return str(_save_files({f"{name}.txt": text for name, text in templates.items()}))


def save_problems(rows: object) -> str:
    """Save `rows`, each a question or the columns of one problem, and return the path of the JSONL file."""
    if not (isinstance(rows, list | tuple) and rows and all(isinstance(row, str | Mapping) for row in rows)):
        raise InputError(
            'Give a list of rows such as {"question": "2 + 2?", "answer": "4"}. For a DataFrame, pass '
            'to_dicts() in Polars or to_dict("records") in pandas.'
        )
    try:
        lines = [_encode_row({"question": row} if isinstance(row, str) else row) for row in rows]
    except (TypeError, ValueError) as error:
        raise InputError(f"Each value must be a string, number, list or dict: {error}") from None
    return str(_save_files({"problems.jsonl": "\n".join(lines)}) / "problems.jsonl")


def _encode_row(row: Mapping[str, object]) -> str:
    def convert_array(value: Any) -> object:
        if not hasattr(value, "tolist"):
            raise TypeError(f"a {type(value).__name__} is not supported.")
        return value.tolist()

    # pandas marks a missing value with NaN.
    cells = {name: None if isinstance(cell, float) and isnan(cell) else cell for name, cell in row.items()}
    return json.dumps(cells, default=convert_array)


def _save_files(texts: Mapping[str, str]) -> Path:
    """Write `texts`, which are keyed by filename, and return the directory that contains them."""
    digest = sha256(json.dumps(sorted(texts.items())).encode()).hexdigest()
    directory = user_state_path("tts-async") / "inline" / digest[:24]
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in texts.items():
            with NamedTemporaryFile(dir=directory, delete=False) as file:
                file.write(text.encode(errors="replace"))
            Path(file.name).replace(directory / name)  # Atomic, because shards may start together.
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Set XDG_STATE_HOME to a writable directory."
        ) from None
    return directory
