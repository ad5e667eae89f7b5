"""Script that writes Reasoning Gym entries to a JSON file: `generate_games.py SETTINGS_JSON OUTPUT_PATH`.

If it fails, the last line of its stderr is shown to the user.
"""

import json
import os
import random
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from reasoning_gym.factory import DATASETS, create_dataset


def generate_entries(task: str, size: int, seed: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Return `size` Reasoning Gym entries for `task`. Exit with a message for an unknown task or option."""
    if task not in DATASETS:
        sys.exit(f"Set task to one of: {', '.join(sorted(DATASETS))}.")
    # DATASETS maps each task to its dataset class and its configuration dataclass.
    valid_options = [field.name for field in fields(DATASETS[task][1]) if field.name not in ("size", "seed")]
    if unknown := [option for option in options if option not in valid_options]:
        sys.exit(f"The task has no option {unknown[0]!r}. Choose from: {', '.join(valid_options)}.")
    # A few tasks use the global random generators.
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return list(create_dataset(task, size=size, seed=seed, **options))


def _to_serializable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if isinstance(value, set | frozenset) else str(value)


if __name__ == "__main__":
    output_path = Path(sys.argv[2])
    text = json.dumps(generate_entries(**json.loads(sys.argv[1])), default=_to_serializable)
    temporary_path = output_path.with_suffix(f".{os.getpid()}.tmp")
    temporary_path.write_text(text)
    temporary_path.replace(output_path)
