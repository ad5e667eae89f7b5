"""The files that the report writes: pages, exported tables and figures."""

import base64
import csv
import gzip
import io
import re
from html import unescape
from html.parser import HTMLParser
from random import Random

import orjson
import polars as pl
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from tests.pipeline.report.sample_runs import MIXES, STATE_COUNT, make_analysed_run, make_job
from tts_async.errors import InputError
from tts_async.pipeline.report import artifacts, contents
from tts_async.pipeline.report import writer as write
from tts_async.pipeline.report.explorer import packing
from tts_async.pipeline.report.figures import render
from tts_async.pipeline.report.figures.layout import SeriesStyles
from tts_async.pipeline.report.figures.specs import BLUE, GREY, ORANGE, Chart, LineStyle, Panel, PlotLine
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.summary import summarize_run
from tts_async.pipeline.report.tables.cells import Table, make_name_cell
from tts_async.pipeline.report.tables.export import export_csv, export_latex
from tts_async.pipeline.report.writer import write_report
from tts_async.store.writer import RunWriter


@pytest.fixture
def banners(monkeypatch):
    """The banner of each exported figure. Rendering is mocked, because it is slow and tested separately."""
    recorded = []
    monkeypatch.setattr(
        artifacts, "render_chart", lambda chart, banner: recorded.append(banner) or {"png": b"-", "pdf": b"-"}
    )
    return recorded


def read_visible_text(path):
    html = re.sub(r'<span class="term".*?>(.*?)</span>', r"\1", path.read_text())
    fragments, parser = [], HTMLParser()
    parser.handle_data = fragments.append
    parser.feed(re.sub(r"<(script|style)\b.*?</\1>", "", html, flags=re.DOTALL))
    return " ".join(" ".join(fragments).split())


def read_documents(path, kind):
    """Return the documents of `kind` that the page at `path` embeds, by the rest of their key."""
    documents = {}
    for escaped_key, content in re.findall(r'data-name="(.*?)">(.*?)<', path.read_text()):
        document_kind, *key = orjson.loads(unescape(escaped_key))
        if document_kind == kind:
            documents[tuple(key)] = orjson.loads(gzip.decompress(base64.b64decode(content)))
    return documents


def read_first_reply(path):
    steps = next(iter(read_documents(path, "steps").values()))
    return steps["texts"][steps["steps"]["0 1 0"]["answer"]["text"]][0]


def test_exports_match_analysis(tmp_path, banners):
    run = make_analysed_run(tmp_path, make_job(["a", "mix"], ["self_refine", "parallel"], mixes=MIXES))

    text = read_visible_text(write_report(run))

    exported = pl.read_csv(run.directory / "tables" / "attractors.csv").filter(model="a")
    hit = run.metrics().filter(metric="hit_by_4", model="a").select("value", "low", "high", "n").row(0)
    assert exported.select("hit_by_4", "hit_by_4_low", "hit_by_4_high", "hit_by_4_n").row(0) == hit
    assert hit[0] == pytest.approx(2 / 3)
    assert "66.7% of trajectories were in an attractor" in text
    assert not re.search("simulated|partial|127.0.0.1", text, re.IGNORECASE)
    assert set(banners) == {""}


def test_simulated_run_is_flagged_in_all_files(tmp_path, banners):
    run = make_analysed_run(tmp_path, make_job(["a"]), simulated=True)

    assert "Simulated run" in read_visible_text(write_report(run))
    assert set(banners) == {"SIMULATED RUN"}
    exports = list((run.directory / "tables").iterdir())
    assert exports and all("simulated" in path.read_text() for path in exports)
    assert "Simulated run" in read_visible_text(write_report(run, "1"))


SPARSE_RUNS = {
    "no gold": ({"gold": False}, ["self_refine"], "attractors", "outcomes"),
    "only direct": ({}, ["direct"], "outcomes", "attractors"),
    "only direct, no gold": ({"gold": False}, ["direct"], "completeness", "outcomes"),
    "one problem": ({"ids": ["1"]}, ["rsa", "parallel"], "sequential_vs_parallel", "mix_vs_primary"),
    "nothing finished": (
        {"is_stored": lambda row: row["step"] < 3},
        ["self_refine"],
        "completeness",
        "attractors",
    ),
    "no answers": ({"is_stored": lambda row: False}, ["self_refine"], "completeness", "outcomes"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "methods", "present", "absent"), SPARSE_RUNS.values(), ids=SPARSE_RUNS)
def test_sparse_run_renders_valid_page(tmp_path, banners, changes, methods, present, absent):
    run = make_analysed_run(tmp_path, make_job(["a"], methods), **changes)

    page = write_report(run)

    html = page.read_text()
    summary = summarize_run(run)
    text = " ".join(
        [read_visible_text(page), *summary.sentences, *summary.notes, *map(" ".join, summary.table)]
    )
    assert not re.search(r"\b(None|nan|NaN|null|inf)\b", text)
    assert not re.search(r"</h2>\s*</section>", html)
    assert f'id="table-{present}"' in html and f'id="table-{absent}"' not in html
    assert all(f'id="{target}"' in html for target in re.findall(r'<a [^>]*href="#(\w.*?)["/]', html))


def test_unfinished_run_is_flagged_partial(tmp_path, banners):
    run = make_analysed_run(
        tmp_path, make_job(["a"]), is_stored=lambda row: row["problem"] == "1" or row["step"] < 9
    )

    assert "Partial run: 1 of 2 groups finished" in read_visible_text(write_report(run))
    assert set(banners) == {"PARTIAL RUN"}
    assert pl.read_csv(run.directory / "tables" / "attractors.csv")["partial"].all()
    assert summarize_run(run).sentences[0].startswith("Partial run")


def test_live_run_is_reported_without_lock(tmp_path, banners):
    run = make_analysed_run(tmp_path, make_job(["a"]))
    with RunWriter(run.directory) as writer:
        writer.append("answers", {"key": 1, "text": "new"})
        writer.append("failures", {"key": 2, "drawn": "a", "stage": "generate", "cause": "overflow"})

        text = read_visible_text(write_report(run))

    assert "Partial run: 1 answer arrived after the analysis." in text
    assert "a generate overflow 1" in text


def test_only_stale_exports_are_deleted(tmp_path, banners):
    run = make_analysed_run(tmp_path, make_job(["a"]))
    write_report(run)
    assert (run.directory / "figures" / "coverage.pdf").exists()
    (user_file := run.directory / "figures" / "custom.pdf").write_text("custom")
    (run.directory / "analysis" / "summary.parquet").unlink()

    assert "none analysed yet" in read_visible_text(write_report(run))
    assert [*(run.directory / "figures").iterdir(), *(run.directory / "tables").iterdir()] == [user_file]


@pytest.mark.slow
def test_large_run_is_sampled(tmp_path, banners, monkeypatch):
    monkeypatch.setattr(packing, "MAX_SAMPLE_ANSWERS", 4 * 3 * STATE_COUNT)
    reply = Random(0).randbytes(10_000).hex()

    def lengthen_replies(_, answers):
        return answers.with_columns(text=pl.lit(reply) + pl.col("text"))

    job = make_job(["a"], benchmarks=["x", "y"])
    run = make_analysed_run(tmp_path, job, ids="123", text="", gold=False, before_analysis=lengthen_replies)
    problem_page = write_report(run, "y/3")
    assert read_first_reply(problem_page) == f"{reply} 0.1"
    problem_bytes = len(
        re.search(r'steps.*?">(.*?)<', problem_page.read_text().partition("data-name=")[2])[1]
    )

    base_bytes = len(re.sub(r'<script[^>]* data-name=".*?">.*?<', "", write_report(run).read_text()).encode())

    monkeypatch.setattr(write, "MAX_REPORT_BYTES", base_bytes + 2.5 * problem_bytes)
    page = write_report(run)
    assert "replies to a random sample of 2 of the 6 problems (drawn with seed 0" in read_visible_text(page)
    assert [benchmark for benchmark, _ in read_documents(page, "problem")] == ["x", "y", "x", "y"]
    assert [name[0] for name in read_documents(page, "steps")] == ["x", "y"]
    assert read_first_reply(page) == f"{reply} 0.1"

    monkeypatch.setattr(write, "MAX_REPORT_BYTES", base_bytes + 15_000)
    assert "show only their start and end" in read_visible_text(write_report(run))
    assert page.stat().st_size <= base_bytes + 16_000
    truncated = read_first_reply(page)
    assert (
        truncated.startswith(reply[:20])
        and "omitted" in truncated
        and truncated.endswith(f"{reply[-20:]} 0.1")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "has_trajectories"),
    [("MAX_SAMPLE_ANSWERS", False), ("MAX_REPLY_COUNT", True), ("MAX_REPLY_BYTES", True)],
)
def test_oversized_problem_is_omitted_before_it_is_read(
    tmp_path, banners, monkeypatch, limit, has_trajectories
):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])
    monkeypatch.setattr(packing, limit, 1)
    monkeypatch.setattr(packing, "read_steps", lambda *_: pytest.fail("The replies were read."))

    page = write_report(run)

    assert "no replies. The replies to 1 problem are too large" in read_visible_text(page)
    assert bool(read_documents(page, "problem")) == has_trajectories
    assert not read_documents(page, "steps")


def test_page_embeds_exports(tmp_path, banners):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])

    first_html = write_report(run).read_bytes()
    links = re.findall(r'href="data:.*?base64,(.*?)" download="(.*?)"', write_report(run).read_text())

    embedded = {name: base64.b64decode(content) for content, name in links}
    files = [*run.directory.glob("tables/*"), *run.directory.glob("figures/*.pdf")]
    assert first_html == run.report_path.read_bytes()
    assert embedded and embedded == {path.name: path.read_bytes() for path in files}


def test_problem_page_filenames_are_safe(tmp_path):
    ids = ["../../up", "A", "a", "漢" * 200]
    run = make_analysed_run(tmp_path, make_job(["a"], ["direct"], benchmarks=["x", "y"]), ids=ids)

    pages = [write_report(run, f"x/{problem_id}") for problem_id in ids]

    assert {page.parent for page in pages} == {run.directory / "problems"}
    assert len({page.name.lower() for page in pages}) == len(ids)
    assert not (run.directory / "report.html").exists()
    with pytest.raises(InputError, match="Specify one of 'x/a' and 'y/a'"):
        write_report(run, "a")
    with pytest.raises(InputError, match="has no problem 'b'"):
        write_report(run, "b")


def test_overlapping_attractors_are_filtered(tmp_path):
    run = make_analysed_run(tmp_path, make_job(["a"]), ids=["1"])
    columns = {"attractor": [3, 1, 0, 2], "clusters": [[5], [1, 2], [2], [2, 3]]}
    attractors = run.result("attractors").drop(*columns).join(pl.DataFrame(columns), how="cross")
    attractors.write_parquet(run.directory / "analysis" / "attractors.parquet")

    (problem,) = read_documents(write_report(run, "1"), "problem").values()

    assert [attractor["clusters"] for attractor in problem["groups"][0]["lettered_attractors"]] == [[2], [5]]


def test_exports_escape_names():
    names = ["=1+1", " @SUM(A1)", "a;=1+1", "-2", "two\nlines", r"[x] \input{y} 5% $_^~&#"]
    table = Table("Title", "Caption", {"model": "Model"}, [{"model": make_name_cell(name)} for name in names])

    cells = [cell for (cell,) in csv.reader(io.StringIO(export_csv(table, []).decode()))]
    latex = export_latex(table, "names", []).decode()

    assert cells[1:6] == ["'=1+1", "' @SUM(A1)", "a;'=1+1", "'-2", r"two\nlines"]
    assert r"{[}x{]} \textbackslash{}input\{y\} 5\% \$\_\textasciicircum{}\textasciitilde{}\&\# \\" in latex


def test_latex_puts_run_status_in_comments(tmp_path, banners):
    run = make_analysed_run(
        tmp_path, make_job(["a", "mix"], ["self_refine", "parallel"], mixes=MIXES), ids=["1"]
    )
    write_report(run)

    files = {path.stem: path.read_text() for path in run.directory.glob("tables/*.tex")}

    captions = [re.search(r"\\caption.*", text)[0] for text in files.values()]
    assert not re.search(r"\?|\.\.|groups? finished;|no failed calls|the paper", " ".join(captions))
    assert "Rance et al.'s Table 6" in files["outcomes"]
    assert "\n% 4 of 4 groups finished; no failed calls.\n" in files["sequential_vs_parallel"]


@pytest.mark.parametrize("point_count", [3, 30])
def test_overlapping_lines_stay_visible(point_count):
    colours = ["#ff0000", "#00ff00", "#0000ff"]
    curve = pl.DataFrame({"x": range(4, 4 + point_count)}).with_columns(value=0.9, low=0.9, high=0.9)
    lines = [PlotLine(LineStyle(colour, colour), curve, chance_level=0.1) for colour in colours]

    png = render.render_chart(Chart("", "", [Panel("", "", "", lines=lines)], 1, ""), "")["png"]

    image = imread(io.BytesIO(png))[..., :3]
    height, width, _ = image.shape
    # Both regions exclude the legend and error bars. The upper one has the lines, and the lower the markers.
    for region in (
        image[height // 5 : height // 2, width // 4 : width // 2],
        image[height // 2 :, : width // 2],
    ):
        assert all((abs(region - to_rgb(colour)).max(axis=-1) < 0.1).sum() > 30 for colour in colours)


def test_line_under_dotted_line_is_not_widened():
    curve = pl.DataFrame({"x": range(30)}).with_columns(value=0.9, low=0.9, high=0.9)
    red = PlotLine(LineStyle("line", "#ff0000"), curve)
    dotted = PlotLine(LineStyle("line", "#0000ff", "dotted"), curve)

    def measure_red_thickness(lines):
        png = render.render_chart(Chart("", "", [Panel("", "", "", lines=lines)], 1, ""), "")["png"]
        image = imread(io.BytesIO(png))[..., :3]
        height, width, _ = image.shape
        is_red = abs(image[height // 5 :, width // 4 : width // 2] - to_rgb("red")).max(axis=-1) < 0.1
        return is_red.any(axis=1).sum()

    assert measure_red_thickness([red, dotted]) == measure_red_thickness([red]) > 0


def test_sweeps_get_separate_figures(tmp_path):
    mixes = MIXES | {
        "mix@c0.5": MIXES["mix"] | {"concentration": 0.5},
        "annealed": MIXES["mix"] | {"anneal": [0.75, 1]},
        "pool": {"models": ["a", "c"]},
    }
    models = {"a@t0.5": {"name": "a", "temperature": 0.5}}
    job = make_job(["a", "a@t0.5", *mixes], ["self_refine", "parallel"], mixes=mixes, models=models)
    results = Results(make_analysed_run(tmp_path, job, ids=["1"]))

    def get_colours(figure):
        chart = contents.CHART_BUILDERS[figure](results, SeriesStyles(results))
        return {line.style.label: line.style.colour for line in chart.panels[0].lines}

    assert get_colours("coverage") == {"a": BLUE, "mix": ORANGE, "Parallel, mix": GREY, "Parallel, a": GREY}
    assert list(get_colours("accuracy_by_compute")) == ["Self-refine", "Majority vote"]
    assert list(get_colours("coverage_by_entry")) == ["a", "mix", "a, independent", "mix, independent"]
    assert list(get_colours("concentration")) == ["c = 0", "c = 0.5", "Primary model alone"]
    assert list(get_colours("temperature")) == ["Temperature = 0.5", "Temperature = 1", "mix"]
    assert list(get_colours("annealing").values()) == [ORANGE, BLUE]
    assert list(get_colours("pools").values()) == [ORANGE, BLUE, GREY]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_figures_render_any_name_with_banner(tmp_path):
    results = Results(
        make_analysed_run(tmp_path, make_job([r"_$\nosuch{$ 模型"], benchmarks=["$^$"]), ids=["1"])
    )
    chart = contents.CHART_BUILDERS["hit_rate"](results, SeriesStyles(results))

    without_banner, with_banner = render.render_chart(chart, ""), render.render_chart(chart, "SIMULATED RUN")

    assert without_banner["png"].startswith(b"\x89PNG") and without_banner["png"] != with_banner["png"]
    assert b"SIMULATED RUN" in with_banner["pdf"] and b"/Type3" not in with_banner["pdf"]
