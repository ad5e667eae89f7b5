"""The routes of the `view` command. No route takes a file path, and no route writes to the run."""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import orjson
import polars as pl
from aiohttp import web
from aiohttp.typedefs import Handler
from anyio import to_thread

from tts_async.commands.status_notices import describe_state, list_delays, list_errors
from tts_async.errors import TtsError
from tts_async.pipeline.report import caveats, page
from tts_async.pipeline.report.explorer.forks import read_fork_outcomes
from tts_async.pipeline.report.explorer.problems import build_problem_table, find_long_questions
from tts_async.pipeline.report.explorer.programs import Highlighter
from tts_async.pipeline.report.explorer.steps import build_steps_document, read_steps
from tts_async.pipeline.report.explorer.trajectories import ProblemId, build_problem_documents, match_problems
from tts_async.pipeline.report.results import Results, Row
from tts_async.store.run import Run, translate_corruption_errors
from tts_async.store.schemas import GROUP_COLUMNS
from tts_async.store.status import is_writer_dead, read_status
from tts_async.utils.tasks import open_task_group
from tts_async.utils.text import format_count
from tts_async.utils.web import ListenAddress, serve_app
from tts_async.viewer.interim import InterimAnalyzer
from tts_async.viewer.progress import ProgressScreen
from tts_async.viewer.search import SearchQuery, search_replies
from tts_async.viewer.watcher import FileStats, RunWatcher, stat_files

if TYPE_CHECKING:
    from tts_async.pipeline.report.artifacts import ReportArtifacts

type QueryParams = Mapping[str, str]
MAX_HITS_PER_REQUEST = 40
_SEARCH_PROGRESS_SECONDS = 0.15  # The interval between progress messages of a search.
_READER_THREAD_COUNT = 3  # This also bounds the memory.


@asynccontextmanager
async def serve_viewer(
    run_directory: Path, address: ListenAddress, *, interim: bool = True
) -> AsyncIterator[str]:
    """Serve `run_directory` at `address` and yield the URL. With `interim`, analyse new answers too."""
    viewer = Viewer(run_directory)
    async with serve_app(viewer.create_app(), address) as url, open_task_group() as tasks:
        tasks.start_soon(viewer.index_parts)
        if interim:
            tasks.start_soon(viewer.interim_analyzer.run_forever)
        yield url
        tasks.cancel_scope.cancel()


class Viewer:
    """The request handlers of the viewer. They read the run only in worker threads."""

    def __init__(self, run_directory: Path) -> None:
        self._watcher = RunWatcher(run_directory)
        self.interim_analyzer, self._progress = InterimAnalyzer(self._watcher), ProgressScreen(self._watcher)
        self._read_limiter = anyio.CapacityLimiter(_READER_THREAD_COUNT)
        # A separate limiter, so that queued plots do not occupy the reader threads.
        self._plot_limiter = anyio.CapacityLimiter(1)
        # Matplotlib's settings are global, and in older anyio a thread can outlive its limiter token.
        self._plot_lock = threading.Lock()
        self._get_artifacts = lru_cache(1)(lambda results, _table_stats: _create_artifacts(results))
        self._table_stats: FileStats = ()  # When the tables were last shown. Exports match those tables.
        self._get_problem_table = lru_cache(1)(
            lambda results, _plan_version: build_problem_table(self._watcher.get_run(), results)
        )

    def create_app(self) -> web.Application:
        app = web.Application(middlewares=[_reject_cross_site_requests])
        app.on_response_prepare.append(_add_security_headers)
        document_builders: dict[str, Callable[[QueryParams], object]] = {
            "pulse": self._build_pulse,
            "summary": lambda _: {"html": self._render_template("summary.html")},
            "problems": lambda _: self._get_problem_table(
                self._watcher.get_results(), self._get_plan_version()
            ),
            "questions": lambda params: find_long_questions(
                self._watcher.get_run(), _parse_search_text(params)
            ),
            "problem": self._build_problem,
            "steps": self._build_steps,
            "progress": lambda _: self._progress.build_document(),
        }
        for name, build_document in document_builders.items():
            app.router.add_get(f"/api/{name}", self._make_json_handler(build_document))
        app.router.add_get("/", self._handle_page)
        app.router.add_get("/api/results", self._make_json_handler(self._build_results, self._plot_limiter))
        app.router.add_get("/api/search", self._handle_search)
        app.router.add_get("/{path:(?:tables|figures)/[a-z_]+[.][a-z]+}", self._handle_export)
        return app

    async def index_parts(self) -> None:
        """Load each Parquet part's problems and the forks' outcomes, so that the first problem opens fast."""
        with suppress(web.HTTPException):  # The request that needs a corrupt file will report it.
            # Looking up any problem id, even an empty one, fills the watcher's cache.
            await self._run_in_thread(lambda: self._watcher.get_problem_view(("", "")))
            await self._run_in_thread(lambda: read_fork_outcomes(self._watcher.get_results()))

    async def _run_in_thread[T](
        self, function: Callable[[], T], limiter: anyio.CapacityLimiter | None = None
    ) -> T:
        """Call `function` in a worker thread, and convert a failure to read the run into HTTP 503."""

        def call_function() -> T:
            with translate_corruption_errors(self._watcher.directory):
                return function()

        try:
            return await to_thread.run_sync(call_function, limiter=limiter or self._read_limiter)
        except (TtsError, OSError) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None

    def _make_json_handler(
        self, build_document: Callable[[QueryParams], object], limiter: anyio.CapacityLimiter | None = None
    ) -> Handler:
        async def handle_request(request: web.Request) -> web.Response:
            body = await self._run_in_thread(lambda: orjson.dumps(build_document(request.query)), limiter)
            return web.Response(body=body, content_type="application/json")

        return handle_request

    async def _handle_page(self, _: web.Request) -> web.Response:
        self.interim_analyzer.record_activity()
        html = await self._run_in_thread(lambda: self._render_template("view.html"))
        return web.Response(text=html, content_type="text/html")

    def _render_template(self, template: str, results: Results | None = None, **variables: object) -> str:
        results = results or self._watcher.get_results()
        notices = caveats.collect_notices(results, include_advice=False)
        if results is self._watcher.interim_results and results.summary:
            answers = format_count(results.summary["analysed_answers"], "answer")
            notices.append(
                f"Interim results from {answers}. They were computed without any judge or model calls, "
                "and are not saved."
            )
        return page.render_page(
            template,
            results,
            served=True,
            notices=notices,
            version=_get_results_version(results),
            **variables,
        )

    def _build_pulse(self, _: QueryParams) -> Row:
        """Return the status that an idle page polls. It reads tables only after they have changed."""
        self.interim_analyzer.record_activity()
        results, directory = self._watcher.get_results(), self._watcher.directory
        status = self._progress.get_status() if is_writer_dead(directory) else read_status(directory) or {}
        return {
            "version": _get_results_version(results),
            "lists": self._get_plan_version(),
            "partial": bool(caveats.describe_partial_run(results)),
            "running": status.get("state") == "running",
            "activity": describe_state(status) if status else None,
            "notices": [*list_delays(status), *list_errors(status)] if status else [],
            "answers": status.get("answers"),
            "analysing": self.interim_analyzer.is_running,
            "failure": self.interim_analyzer.error,
        }

    def _build_results(self, _: QueryParams) -> Row:
        with self._plot_lock:
            results = self._watcher.get_results()
            artifacts = self._get_current_artifacts(results)
        html = self._render_template(
            "results.html",
            results,
            artifacts=artifacts,
            get_export_url=lambda path: f"{path}?{_get_results_version(results)}",
        )
        return {"html": html}

    async def _handle_export(self, request: web.Request) -> web.Response:
        """Serve a table or figure of the report as a file, which is generated on request."""

        def build_response() -> web.Response:
            from tts_async.pipeline.report.artifacts import EXPORT_PATHS, MEDIA_TYPES

            path, content = request.match_info["path"], None
            if path in EXPORT_PATHS:
                with self._plot_lock:
                    content = self._get_artifacts(self._watcher.get_results(), self._table_stats).export_file(
                        path
                    )
            if content is None:
                raise web.HTTPNotFound(text="This run has no such table or figure.")
            return web.Response(body=content, content_type=MEDIA_TYPES[path.rpartition(".")[2]])

        return await self._run_in_thread(build_response, self._plot_limiter)

    def _get_current_artifacts(self, results: Results) -> ReportArtifacts:
        """Return the tables and figures of `results`. Their spend follows the stored calls."""
        self._table_stats = self._watcher.stat_tables()
        return self._get_artifacts(results, self._table_stats)

    def _get_plan_version(self) -> str:
        """Return a string that changes whenever the plan or the problems do, as they do under `serve`."""
        paths = (self._watcher.directory / f"{name}.parquet" for name in ("plan", "problems"))
        return str(hash(stat_files(*paths)))

    def _build_problem(self, params: QueryParams) -> Row:
        problem = _parse_problem_id(params)
        run = self._watcher.get_problem_view(problem)
        (document,) = build_problem_documents(run, self._watcher.get_results(), [problem])
        if not document["groups"]:
            raise web.HTTPNotFound(text="This run has no such problem.")
        return document

    def _build_steps(self, params: QueryParams) -> Row:
        """Return the document for the answer that `params` identifies by group, seed, step and slot."""
        problem = _parse_problem_id(params)
        seed, step, slot = (_parse_integer(params, name) for name in ("seed", "step", "slot"))
        group_filters = (pl.col(name) == params.get(name, "") for name in GROUP_COLUMNS)
        trajectory = pl.all_horizontal(match_problems([problem]), pl.col("seed") == seed, *group_filters)
        for refresh in (False, True):  # The answer may be newer than the cached snapshot.
            run = self._watcher.get_problem_view(problem, refresh=refresh)
            steps = read_steps(run, self._watcher.get_results(), trajectory, (step, slot))
            if steps.answers:
                break
        return build_steps_document(steps, Highlighter())

    async def _handle_search(self, request: web.Request) -> web.StreamResponse:
        """Stream hits and progress as JSON lines, until the search ends or the client disconnects."""
        params = request.query
        text = _parse_search_text(params)
        filters = {name: params[name] for name in GROUP_COLUMNS if name in params}
        query = SearchQuery(text, "thinking" in params, filters)
        # To continue a search, the client sends the number of rows already searched in each table.
        offsets = {name: _parse_integer(params, name) for name in ("calls", "answers") if name in params}

        def open_run() -> Run:
            if "problem" in params:
                return self._watcher.get_problem_view(_parse_problem_id(params))
            return self._watcher.get_run()

        updates = search_replies(await self._run_in_thread(open_run), query, offsets, MAX_HITS_PER_REQUEST)
        response = web.StreamResponse()
        response.content_type = "application/x-ndjson"
        with suppress(ConnectionError):
            while update := await self._run_in_thread(lambda: _advance_search(updates)):
                if not response.prepared:
                    await response.prepare(request)
                await response.write(orjson.dumps(update, option=orjson.OPT_APPEND_NEWLINE))
        return response


def _advance_search(updates: Iterator[Row]) -> Row | None:
    """Consume `updates` until one has hits or a progress message is due, and return the last one consumed.

    Return None if `updates` was already exhausted.
    """
    update, deadline = None, time.monotonic() + _SEARCH_PROGRESS_SECONDS
    for update in updates:
        if update["hits"] or time.monotonic() > deadline:
            break
    return update


def _create_artifacts(results: Results) -> ReportArtifacts:
    # A lazy import: loading Matplotlib would delay the first page.
    from tts_async.pipeline.report.artifacts import ReportArtifacts

    return ReportArtifacts(results)


def _get_results_version(results: Results) -> str:
    return str(results.loaded_at_ns)


def _parse_problem_id(params: QueryParams) -> ProblemId:
    return params.get("benchmark", ""), params.get("problem", "")


def _parse_search_text(params: QueryParams) -> str:
    if not 0 < len(text := params.get("text", "")) <= 1000:
        raise web.HTTPBadRequest(text="The search text must have 1 to 1,000 characters.")
    return text


def _parse_integer(params: QueryParams, name: str) -> int:
    value = params.get(name, "")
    if not (value.isascii() and value.isdigit() and len(value) <= 10):
        raise web.HTTPBadRequest(text=f"The query parameter {name} must be an integer of 1 to 10 digits.")
    return int(value)


@web.middleware
async def _reject_cross_site_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Reject requests from other sites' pages, which cannot read a response but could time a search."""
    if request.path != "/" and request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise web.HTTPForbidden(text="This server rejects cross-site requests.")
    return await handler(request)


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    policy = page.build_content_security_policy(served=True)
    response.headers.update(
        {
            "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
        }
    )
