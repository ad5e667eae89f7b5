"""Finding the files of an import, and the importer of each."""

import glob
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tts_async.datasets.columns import format_quoted_list
from tts_async.datasets.file_readers import Row
from tts_async.errors import InputError
from tts_async.pipeline.importing.importers import TOOL_IMPORTERS
from tts_async.pipeline.importing.importers.importer import Importer, ImportNotes
from tts_async.pipeline.importing.importers.table import TableImporter
from tts_async.store.manifest import is_run_directory
from tts_async.utils.text import format_count


@dataclass(frozen=True)
class Sources:
    """The paths of one import, by importer, and a SHA-256 digest of their contents."""

    paths: dict[Importer, list[Path]]
    digest: str

    def read_rows(self, notes: ImportNotes) -> Iterator[Row]:
        for importer, paths in self.paths.items():
            yield from importer.read_rows(paths, notes)


def find_sources(patterns: Sequence[str | Path], columns: Mapping[str, str], notes: ImportNotes) -> Sources:
    """Return the sources in `patterns`, which are files, directories or globs. Raises InputError.

    `columns` maps a field to the name of its column in tables. A copy of an earlier source is left out.
    """
    table_importer = TableImporter(columns)
    paths: dict[Importer, list[Path]] = {}
    digests: dict[str, None] = {}
    try:
        for path in (path for pattern in patterns for path in _expand_pattern(pattern)):
            for importer, source in _find_importers(path, table_importer, notes):
                if importer is table_importer:  # Reject an unsuitable file before it is hashed.
                    next(table_importer.read_rows([source], ImportNotes()))
                if (digest := _hash_source(source)) in digests:
                    notes.count_omitted("file", "an earlier file has the same content")
                else:
                    digests[digest] = None
                    paths.setdefault(importer, []).append(source)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
    if columns and table_importer not in paths:
        raise InputError("--column applies only to tables, and there is none among the files. Remove it.")
    combined_digest = hashlib.sha256("".join(digests).encode()).hexdigest()
    return Sources(paths, combined_digest if len(digests) > 1 else next(iter(digests)))


def _expand_pattern(pattern: str | Path) -> list[Path]:
    """Return the paths that match `pattern`, or `pattern` itself if it exists or nothing matches."""
    matches = [] if Path(pattern).exists() else sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return list(map(Path, matches)) or [Path(pattern)]


def _find_importers(path: Path, table_importer: Importer, notes: ImportNotes) -> list[tuple[Importer, Path]]:
    """Return each source at or below `path` with its importer.

    A directory's tables are read only if it has no tool's output, because tools also write JSON summaries.
    """
    entries = list(_iter_entries(path))
    sources = [(importer, entry) for importer, entry in entries if importer]
    if not path.is_dir():
        return sources or [(table_importer, path)]
    sources = sources or [
        (table_importer, entry) for _, entry in entries if table_importer.recognizes_path(entry)
    ]
    if not sources:
        tool_names = ", ".join(importer.name for importer in TOOL_IMPORTERS)
        raise InputError(
            f"{path} contains no table and no output of a supported tool ({tool_names}). Check the path. "
            "lm-eval needs --log_samples."
        )
    source_paths = {source for _, source in sources}
    if skipped := [entry.relative_to(path) for _, entry in entries if entry not in source_paths]:
        notes.add_sentence(
            f"No answers were read from {format_count(len(skipped), 'other file')} in {path}: "
            f"{format_quoted_list(skipped, 3)}."
        )
    return sources


def _iter_entries(path: Path) -> Iterator[tuple[Importer | None, Path]]:
    """Yield the files and recognised directories at or below `path`, each with its tool's importer or None.

    Hidden entries, run directories and links to directories are not searched.
    """
    importer = next((importer for importer in TOOL_IMPORTERS if importer.recognizes_path(path)), None)
    if importer or not path.is_dir():
        yield importer, path
    elif not is_run_directory(path):
        for child in sorted(path.iterdir()):
            if not (child.name.startswith(".") or (child.is_symlink() and child.is_dir())):
                yield from _iter_entries(child)


def _hash_source(path: Path) -> str:
    """Return the SHA-256 digest of a file and its write-ahead log, or of a directory's listing."""
    digest = hashlib.sha256()
    if path.is_dir():
        for file_path in sorted(filter(Path.is_file, path.rglob("*"))):
            digest.update(f"{file_path.relative_to(path)!a} {file_path.stat().st_size}\n".encode())
    else:
        for file_path in (path, *filter(Path.exists, [path.with_name(f"{path.name}-wal")])):
            with file_path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
