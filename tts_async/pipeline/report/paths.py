"""Removes this machine's directories, which often contain a user name, from text that a report shows."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from tts_async.store.manifest import Manifest


def create_path_shortener(manifest: Manifest) -> Callable[[str], str]:
    """Return a function that shortens, in a text, the absolute paths of the files in `manifest`.

    A path becomes relative to the job file's directory if it is inside it, and otherwise just the file name.
    """
    job = manifest.job
    paths = _find_paths([job.model_dump(), manifest.imported_from])
    directories = {str(PurePath(path).parent) for path in paths}
    if job.file:
        job_directory = PurePath(job.file).parent
        directories = {name for name in directories if job_directory not in PurePath(name).parents}
        directories.add(str(job_directory))
    # The longest directory must match first, and only at the start of a path.
    prefixes = sorted(directories - {"/", "."}, key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w/])(?:{'|'.join(map(re.escape, prefixes))})/")
    return lambda text: pattern.sub("", text) if prefixes else text


def _find_paths(value: object) -> Iterator[str]:
    """Yield the strings in the nested `value` that start like an absolute path."""
    match value:
        case str() if value.startswith("/"):
            yield value
        case dict():
            yield from _find_paths(list(value.values()))
        case list() | tuple():
            for item in value:
                yield from _find_paths(item)
