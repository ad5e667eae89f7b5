"""The directories of the jobs and prompts that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout has them at its top level.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

JOBS_DIRECTORY = _ROOT / "jobs"
PROMPTS_DIRECTORY = _ROOT / "prompts"
