"""Writes the report's page and exported files. It needs no lock, because a run writes none of these files."""

import base64
import re
from pathlib import Path

from tts_async.errors import Halted
from tts_async.pipeline.report.artifacts import EXPORT_PATHS, MEDIA_TYPES, ReportArtifacts
from tts_async.pipeline.report.explorer.packing import (
    NO_DOCUMENTS,
    PackedDocuments,
    find_problem,
    pack_problem,
    pack_sample,
)
from tts_async.pipeline.report.links import build_screen_url
from tts_async.pipeline.report.page import render_page
from tts_async.pipeline.report.results import Results
from tts_async.store.files import write_atomically
from tts_async.store.run import Run
from tts_async.utils.hashing import stable_hash

MAX_REPORT_BYTES = 24_900_000  # Under 25 MB, so that the page can be sent by email.
# File contents by path in the run directory. None deletes a file that an earlier report wrote.
type FileContents = dict[str, bytes | None]


def write_report(run: Run, problem: str | None = None) -> Path:
    """Write report.html, tables/ and figures/ in the directory of `run`, and return the page's path.

    If `problem` is given, as an id or as benchmark/id, write only a page for that problem.
    """
    results = Results(run)
    page_path, files = _render_report(results) if problem is None else _render_problem_page(results, problem)
    try:
        for path, content in files.items():
            _write_or_delete(run.directory / path, content)
    except OSError as error:
        raise Halted(
            f"Cannot write the report to {run.directory}: {error.strerror}. "
            "Free some disk space, or copy the run to a writable directory."
        ) from None
    return run.directory / page_path


def _render_report(results: Results) -> tuple[str, FileContents]:
    """Return the page's path in the run directory, and the contents of the page and all exports."""
    artifacts = ReportArtifacts(results)
    exports = {path: artifacts.export_file(path) for path in EXPORT_PATHS}

    def get_export_url(path: str) -> str:
        """Return a data URL, so that the page can be shared without the exported files."""
        media_type = MEDIA_TYPES[path.rpartition(".")[2]]
        return f"data:{media_type};base64,{base64.b64encode(exports[path] or b'').decode()}"

    def render_html(packed: PackedDocuments) -> bytes:
        html = render_page(
            "report.html", results, artifacts=artifacts, get_export_url=get_export_url, packed=packed
        )
        return html.encode()

    available_bytes = MAX_REPORT_BYTES - len(render_html(NO_DOCUMENTS))
    return "report.html", exports | {"report.html": render_html(pack_sample(results, available_bytes))}


def _render_problem_page(results: Results, name: str) -> tuple[str, FileContents]:
    """Return the path of the page for the problem `name`, and that page's contents by path."""
    problem = find_problem(results, name)
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", "-".join(problem))[:60].strip("-")
    # The hash distinguishes ids that differ only in case, or in characters that `stem` omits.
    path = f"problems/{stem or 'problem'}-{stable_hash(*problem) % 16**8:08x}.html"
    home_url = build_screen_url("problem", benchmark=problem[0], problem=problem[1])
    packed = pack_problem(results, problem)
    html = render_page("problem.html", results, problem=problem, home_url=home_url, packed=packed)
    return path, {path: html.encode()}


def _write_or_delete(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path, durable=False) as temporary_path:
        temporary_path.write_bytes(content)
