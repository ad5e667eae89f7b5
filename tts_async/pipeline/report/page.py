"""Renders the HTML templates. A page embeds its style and script, and may load no others."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tts_async.pipeline.report.caveats import collect_notices, describe_partial_run
from tts_async.pipeline.report.decision import describe_decision
from tts_async.pipeline.report.findings import collect_findings
from tts_async.pipeline.report.fork_overview import build_fork_chart
from tts_async.pipeline.report.formatting import join_names
from tts_async.pipeline.report.glossary import DEFINITIONS, annotate_terms
from tts_async.pipeline.report.overview import build_outcome_chart
from tts_async.pipeline.report.paths import create_path_shortener
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.score_examples import build_score_examples
from tts_async.pipeline.report.score_overview import build_score_panels
from tts_async.utils.text import format_count

_PACKAGE_DIRECTORY = Path(__file__).parent
# The files in `static/` by suffix, in the order in which they are concatenated.
_STATIC_FILES = {
    "css": ("page", "summary", "tables", "explorer", "plots", "answer-panel", "programs"),
    "js": (
        *("dom", "markup", "source", "history", "tables", "problems", "search", "progress"),
        *("group", "grid", "plot", "strips", "trees", "forks", "descriptions", "graph"),
        *("programs", "answer-panel", "explorer", "app"),
    ),
}


def render_page(template: str, results: Results, *, served: bool = False, **variables: object) -> str:
    """Render `template` with `variables`. A `served` page may fetch documents and figures from its server."""
    defaults = {"partial": describe_partial_run(results), "notices": collect_notices(results)}
    policy = build_content_security_policy(served=served)
    page_template = _create_environment().get_template(template)
    return page_template.render(defaults | variables, results=results, served=served, policy=policy)


def build_content_security_policy(*, served: bool) -> str:
    style_hash, script_hash = _hash_source(_bundle_files("css")), _hash_source(_bundle_files("js"))
    fetch_directives = "img-src 'self' data:; connect-src 'self'" if served else "img-src data:"
    return (
        f"default-src 'none'; {fetch_directives}; style-src {style_hash}; script-src {script_hash}; "
        "base-uri 'none'; form-action 'none'"
    )


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": format_count,
        "join_names": join_names,
        "annotate_terms": annotate_terms,
    }
    environment.globals |= {
        "collect_findings": collect_findings,
        "describe_decision": describe_decision,
        "build_outcome_chart": build_outcome_chart,
        "create_path_shortener": create_path_shortener,
        "build_score_panels": build_score_panels,
        "build_score_examples": build_score_examples,
        "build_fork_chart": build_fork_chart,
        "definitions": DEFINITIONS,
        "style": _bundle_files("css"),
        "script": _bundle_files("js"),
    }
    return environment


@cache
def _bundle_files(suffix: str) -> str:
    paths = (_PACKAGE_DIRECTORY / "static" / f"{stem}.{suffix}" for stem in _STATIC_FILES[suffix])
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _hash_source(text: str) -> str:
    """Return the Content-Security-Policy hash that allows `text` as an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
