"""The interface of a pipeline stage. To add a stage, implement `Stage` and list it in `pipeline.runner`."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Protocol

from tts_async.session.session import Session


class MissingOutput(NamedTuple):
    """Something that a stage could not produce. The stage then runs again next time."""

    message: str
    fails_run: bool = True  # If false, the message is only shown, and the run can still be complete.


class Stage(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def tables(self) -> Sequence[str]:
        """The append-only tables that only this stage writes."""

    @property
    def outputs(self) -> Sequence[str]:
        """The files that only this stage writes, as glob patterns relative to the run directory."""

    def compute_fingerprint(self, session: Session) -> object:
        """Return all that the result depends on, as JSON-like data. The stage reruns when this changes."""

    async def run(self, session: Session) -> list[MissingOutput]:
        """Do the remaining work, and return what is missing. If `session` is interrupted, save and return."""


@cache
def compute_package_digest(package_file: str) -> str:
    """Return a digest of the package containing `package_file`, since a new release may change results."""
    paths = sorted(Path(package_file).parent.rglob("*.*"))
    return sha256(b"".join(path.read_bytes() for path in paths if path.suffix != ".pyc")).hexdigest()
