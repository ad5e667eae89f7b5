"""Tests of the HTTP API of `view`, using the same requests as its page."""

import asyncio
import os
import shutil
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx
import orjson
import polars as pl
import psutil
import pytest

from tests.harness import get_prompt
from tests.pipeline.report.sample_runs import make_analysed_run, make_job
from tts_async.cli.view import create_viewer_address
from tts_async.pipeline.report.artifacts import ReportArtifacts
from tts_async.pipeline.report.explorer.markup import TextTable
from tts_async.session.trust import trust_files
from tts_async.store import append_table, layout
from tts_async.store.run import Run
from tts_async.store.schemas import GROUP_COLUMNS, TRAJECTORY_COLUMNS
from tts_async.store.writer import RunWriter
from tts_async.utils.web import ListenAddress
from tts_async.viewer import app, interim, progress
from tts_async.viewer.watcher import stat_files

FORMATS_DIRECTORY = Path(__file__).parents[1] / "store" / "formats"
POSITION_COLUMNS = (*TRAJECTORY_COLUMNS, "step", "slot")


class ViewerClient:
    def __init__(self, client):
        self.get = client.get

    async def get_json(self, route, **params):
        response = await self.get(f"/api/{route}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    async def get_step(self, position):
        """Return the step at `position`, with text indices resolved and each prompt reassembled."""
        document = await self.get_json("steps", **{name: position[name] for name in POSITION_COLUMNS})
        texts = [text for text, _ in document["texts"]]
        step = document["steps"]["{seed} {step} {slot}".format(**position)]
        for reply in filter(None, [step["answer"], *step["calls"]]):
            reply |= {name: texts[reply[name]] for name in ("text", "thinking") if reply[name] is not None}
            for message in reply.get("prompt") or ():
                message[1] = "".join(
                    part if isinstance(part, str) else texts[part[0]][part[1] : len(texts[part[0]]) - part[2]]
                    for part in message[1]
                )
        return step

    async def search_text(self, text, **params):
        hits, update = [], {"after": {}}
        while not update.get("done"):
            response = await self.get("/api/search", params={"text": text, **params, **update["after"]})
            for update in map(orjson.loads, response.text.splitlines()):
                hits += update["hits"]
        return hits

    async def wait_until(self, route, condition, **params):
        with anyio.fail_after(120):
            while not condition(document := await self.get_json(route, **params)):
                assert not (await self.get_json("pulse"))["failure"]
                await anyio.sleep(0.1)
        return document


@asynccontextmanager
async def open_viewer(directory, key=None, interim=False):
    async with (
        app.serve_viewer(directory, ListenAddress(key=key), interim=interim) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield ViewerClient(client)


def stat_tree(directory):
    return stat_files(directory, *sorted(directory.rglob("*")))


async def test_step_includes_calls_thinking_and_prompts(harness):
    harness.write_job(models='["mix"]')
    replies = (
        f"\n Reply {n}, long enough to be stored as a quotation of it. \\boxed{{1}} " for n in range(9)
    )
    harness.server.script = lambda body: {
        "content": next(replies),
        "reasoning_content": f"{body['model']} thinks",
    }
    run = (await harness.run_job()).run

    async with open_viewer(run.directory) as viewer:
        step = await viewer.get_step(run.answers().filter(step=3).collect().row(0, named=True))
        search_results = (
            await viewer.search_text("THINKS", thinking="yes"),
            await viewer.search_text("thinks"),
        )

    sent = harness.server.requests[-2:]
    assert [(call["role"], call["is_answer"]) for call in step["calls"]] == [
        ("critique", False),
        ("revise", True),
    ]
    assert [call["prompt"] for call in step["calls"]] == [[["user", get_prompt(body)]] for body in sent]
    assert [f"model-{call['drawn']} thinks" for call in step["calls"]] == [
        call["thinking"] for call in step["calls"]
    ]
    assert "Reply 3" in step["calls"][0]["text"] and "Reply 4" in step["answer"]["text"]
    assert [[hit["in"] for hit in hits] for hits in search_results] == [["thinking"] * 5, []]


async def test_answers_are_found_in_parts_and_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(append_table, "PART_BYTES", 8000)
    monkeypatch.setattr(layout, "ROW_GROUP_BYTES", 4000)
    monkeypatch.setattr(app, "MAX_HITS_PER_REQUEST", 25)
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1", "2/&?"], text="Ünï (.*)")
    assert len(layout.list_parts(run.directory / "answers")) > 2
    last = run.open_table("answers").read().row(-1, named=True)
    newest = last | {"key": 1, "step": 25, "text": "ünï (.*) at last"}

    with RunWriter(run.directory) as writer:
        async with open_viewer(run.directory) as viewer:
            await viewer.get_json("problem", benchmark="sums", problem="1")
            writer.append("answers", newest)

            assert (await viewer.get_step(newest))["answer"]["text"] == newest["text"]
            assert (await viewer.get_step(last))["answer"]["text"] == last["text"]
            assert (await viewer.get_json("progress"))["newest"][0]["step"] == 25
            (group,) = (await viewer.get_json("problem", benchmark="sums", problem="2/&?"))["groups"]
            hits = await viewer.search_text("üNÏ (.*)")
            single_problem_hits = await viewer.search_text("(.*) 1.", benchmark="sums", problem="1")
            assert not await viewer.search_text("ünï", model="b")

    answers = pl.DataFrame(group["answers"])
    assert answers.height == 73 and answers.filter(pl.col("cluster").is_null())["step"].to_list() == [25]
    assert [tuple(hit[name] for name in POSITION_COLUMNS) for hit in hits] == run.open_table(
        "answers"
    ).read()[list(POSITION_COLUMNS)].rows()
    assert hits[-1]["around"] == ["", "ünï (.*)", " at last"]
    assert [(hit["problem"], hit["seed"]) for hit in single_problem_hits] == [("1", 1)] * 24


@pytest.mark.parametrize("template", ["Here:\n```python\n{}```", "{}"])
def test_excerpt_that_starts_inside_a_program_stays_code(template):
    program = "def f():\n" + "    x = 1\n" * 50 + "\n# A comment\nprint(f())\n"
    texts = TextTable()

    texts.add_text(progress._extract_ending(template.format(program)))

    assert texts.to_document()["texts"][0][1].startswith("<pre><code>…\n# A comment\nprint(f())")


async def test_stored_repetition_finish_reason_is_marked_truncated(tmp_path):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])
    last = run.open_table("answers").read().row(-1, named=True)
    answers = [
        last | {"key": index, "step": last["step"] + index, "finish_reason": reason}
        for index, reason in enumerate(["repetition", "length", "stop", None], 1)
    ]
    with RunWriter(run.directory) as writer:
        for answer in answers:
            writer.append("answers", answer)

    async with open_viewer(run.directory) as viewer:
        steps = [await viewer.get_step(answer) for answer in answers]

    assert [step["answer"]["truncated"] for step in steps] == [True, True, False, False]


@pytest.mark.parametrize("name", ["1", "1-killed", "2"])
async def test_old_formats_are_served_unmodified(tmp_path, name):
    directory = shutil.copytree(FORMATS_DIRECTORY / name / "run", tmp_path / "run")
    before, answers = stat_tree(directory), Run(directory).answers().collect()

    async with open_viewer(directory) as viewer:
        assert (await viewer.get("/")).status_code == 200
        table = await viewer.get_json("problems")
        assert (await viewer.get_json("progress"))["newest"]
        problem_document = await viewer.get_json(
            "problem", **answers.select("benchmark", "problem").row(0, named=True)
        )
        for row in answers.sort(POSITION_COLUMNS).unique(["method", "variant"], keep="last").to_dicts():
            step = await viewer.get_step(row)
            assert step["answer"]["text"] == row["text"]
            # Format 1 needs a replay of the method to get its prompts, and custom methods are never run.
            assert all(bool(call["prompt"]) == (row["method"] != "Twice") for call in step["calls"])
        assert await viewer.search_text(answers["text"][0][:20])

    assert set(table["problems"]["id"]) == set(answers["problem"])
    assert sum(len(group["answers"]["seed"]) for group in problem_document["groups"]) == len(
        answers.filter(problem=problem_document["id"])
    )
    assert stat_tree(directory) == before


async def test_foreign_requests_and_file_paths_are_rejected(tmp_path):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])
    step = dict.fromkeys(GROUP_COLUMNS, "x") | {"seed": 0, "step": 1}

    async with open_viewer(run.directory) as viewer:

        async def get_status(path, **options):
            return (await viewer.get(path, **options)).status_code

        first = await viewer.get("/")
        assert "127.0.0.1:9" not in first.text + (await viewer.get_json("results"))["html"]
        assert "frame-ancestors 'none'" in first.headers["Content-Security-Policy"]
        assert (await viewer.get("/tables/outcomes.csv")).text.startswith("benchmark,method")
        assert await get_status("/", headers={"Host": "viewer.test"}) == 403
        assert await get_status("/api/search?text=a", headers={"Sec-Fetch-Site": "cross-site"}) == 403
        for path in (
            "/manifest.json",
            "/tables/..%2Fmanifest.json",
            "/tables/outcomes.pdf",
            "/tables/hosts.csv",
        ):
            assert await get_status(path) == 404
        assert await get_status("/api/problem?benchmark=sums&problem=7") == 404
        assert await get_status("/api/search?text=") == 400
        assert [
            await get_status("/api/steps", params=step | {"slot": slot}) for slot in ("", "-1", "9" * 30)
        ] == [400] * 3
        assert (await viewer.get_json("steps", **step, slot=9_999_999_999))["steps"] == {}

    async with open_viewer(run.directory, key="secret") as viewer:
        assert (await viewer.get("/api/problems")).status_code == 401
        assert (await viewer.get("/?token=secret", follow_redirects=True)).status_code == 200
        assert await viewer.get_json("problems")


def test_non_loopback_address_gets_new_token():
    keys = [
        create_viewer_address(host, 0, token=token).key
        for host, token in [("localhost", False), ("::1", True), ("gpu", False)]
    ]

    assert keys[0] is None and len(keys[1]) == len(keys[2]) == 32 and keys[1] != keys[2]


async def test_plotting_does_not_block_other_routes(tmp_path, monkeypatch):
    run, release_plot = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"]), threading.Event()
    monkeypatch.setattr(
        ReportArtifacts, "export_file", lambda self, path: release_plot.wait(30) and b"picture"
    )

    async with open_viewer(run.directory) as viewer:
        figures = asyncio.gather(*(viewer.get("/figures/coverage.png") for _ in range(5)))
        await anyio.sleep(0.1)
        try:
            with anyio.fail_after(20):
                assert (await viewer.get_json("progress"))["newest"]
        finally:
            release_plot.set()
        assert [response.content for response in await figures] == 5 * [b"picture"]


async def test_cancelled_plot_finishes_before_next_starts(tmp_path, monkeypatch):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])
    release_plot = threading.Event()
    started_paths = []
    monkeypatch.setattr(
        ReportArtifacts,
        "export_file",
        lambda self, path: started_paths.append(path) or (release_plot.wait(30) and b"picture"),
    )

    async with open_viewer(run.directory) as viewer:
        cancelled_request = asyncio.ensure_future(viewer.get("/figures/coverage.png"))
        while not started_paths:
            await anyio.sleep(0.02)
        cancelled_request.cancel()
        next_request = asyncio.ensure_future(viewer.get("/figures/accuracy.png"))
        await anyio.sleep(0.3)
        started_before_release = list(started_paths)
        release_plot.set()
        assert (await next_request).content == b"picture"
    assert started_before_release == ["figures/coverage.png"]


async def test_corrupt_part_is_named_in_error(tmp_path):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])
    (part := layout.list_parts(run.directory / "answers")[-1]).write_bytes(b"no Parquet")

    async with open_viewer(run.directory) as viewer:
        response = await viewer.get("/api/problem?benchmark=sums&problem=1")

    assert response.status_code == 503 and f"{part} is damaged" in response.text


def get_child_niceness():
    processes = (process.info for process in psutil.process_iter(["ppid", "nice"]))
    return [info["nice"] for info in processes if info["ppid"] == os.getpid()]


@pytest.mark.slow
async def test_interim_results_follow_live_run(harness, monkeypatch):
    monkeypatch.setattr(interim, "MAX_PAUSE_SECONDS", 0.2)
    harness.write_job(seeds=2, analysis="", experiment='method = "self_refine"\nstates = 8')
    harness.server.script = lambda body: "It is \\boxed{2}."
    directory = (await harness.run_job()).run.directory
    before, requests = stat_tree(directory), len(harness.server.requests)

    async with open_viewer(directory, interim=True) as viewer:
        await viewer.wait_until(
            "summary", lambda document: "Interim results from 16 answers" in document["html"]
        )
        assert (await viewer.get_json("problems"))["cells"]["stuck"] == [2]
        assert (stat_tree(directory), len(harness.server.requests)) == (before, requests)

        harness.write_problems(2)
        assert not (await harness.run_job()).incomplete_error
        await viewer.wait_until(
            "pulse", lambda document: document["analysing"] and 19 in get_child_niceness()
        )
        harness.write_problems(3)
        assert not (await harness.run_job()).incomplete_error
        await viewer.wait_until("problems", lambda document: document["cells"]["stuck"] == [2, 2, 2])

        assert not (await harness.run_job("analyze")).incomplete_error
        await viewer.wait_until(
            "summary", lambda document: "Interim" not in document["html"] and "48 answers" in document["html"]
        )


@pytest.mark.slow
async def test_interim_results_of_format_1_skip_custom_code_and_migration(tmp_path):
    shutil.copytree(FORMATS_DIRECTORY / "1-killed", tmp_path, dirs_exist_ok=True)
    manifest = orjson.loads((tmp_path / "run/manifest.json").read_bytes())
    original_directory = Path(manifest["job"]["file"]).parent
    (tmp_path / "run/manifest.json").write_text(
        orjson.dumps(manifest).decode().replace(str(original_directory), str(tmp_path))
    )
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    trust_files(tmp_path / "run", [str(tmp_path / "mine.py")])
    before = stat_tree(tmp_path)

    async with open_viewer(tmp_path / "run", interim=True) as viewer:
        await viewer.wait_until("summary", lambda document: "Interim results" in document["html"])
        for row in Run(tmp_path / "run").answers().collect().to_dicts():
            await viewer.get_step(row)

    assert stat_tree(tmp_path) == before
