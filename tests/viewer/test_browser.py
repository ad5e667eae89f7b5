"""The page, both as report.html and served by `view`, in headless Chromium and Firefox."""

import asyncio
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from urllib.request import urlopen

import polars as pl
import pytest

from tests.harness import PRICE_SETTING, make_error_response, start_scripted_server, wait_until
from tests.pipeline.report.sample_runs import BREAKOUT_STATE, MARKUP, STATE_COUNT, make_analysed_run, make_job
from tests.viewer import browsers
from tests.viewer.code_run import PROGRAM_TEMPLATE, make_code_run
from tests.viewer.lineage_runs import make_fork_run, make_tree_run
from tts_async.cli.status_text import format_status
from tts_async.commands.status import get_run_status
from tts_async.datasets.problem import Problem
from tts_async.messages import Message
from tts_async.pipeline.report.figures.specs import BLUE, GREY, ORANGE
from tts_async.pipeline.report.writer import write_report
from tts_async.store import message_packing
from tts_async.store.run import Run
from tts_async.store.status import STATUS_FILE

SECOND_MODEL = "<b>helper</b>"
LATEX = r"**So** \(\frac{1}{2}\) ![a](picture.png) [b](other.html) $\text{<b>}\emph{so}$ \[x = \boxed{7}\]"
DEEPLY_NESTED_TEXT = (
    "\n\n" + ">" * 3000 + " deep\n\n$" + r"\left(\frac{" * 150 + "x" + r"}{2}\right)" * 150 + "$"
)
LONG_QUESTION_ENDING = " filler" * 50 + " last\nwords"
pytestmark = pytest.mark.slow


def add_calls(writer, answers):
    """Add the mix's calls, with critiques by `SECOND_MODEL`, and make sums/2 solved only by the mix."""
    problems = Run(writer.directory).read_problems().values()
    writer.replace_problems(
        Problem(
            problem.benchmark,
            problem.id,
            problem.question + (LONG_QUESTION_ENDING if problem.id == "2" else ""),
            problem.gold,
            columns={"level": 10 if problem.id == "2" else 9},
        )
        for problem in problems
    )
    unsolved = (pl.col("benchmark") == "sums") & (pl.col("problem") == "2") & (pl.col("model") == "a")
    answers = answers.with_columns(
        pl.col("given_correct") & ~unsolved,
        text=pl.col("text")
        + pl.when(pl.col("step") == 2).then(pl.lit(DEEPLY_NESTED_TEXT)).otherwise(pl.lit(f"\n\n{LATEX}")),
        call_key=pl.when(method="self_refine", model="mix").then("key"),
    )
    messages = [Message("user", f"Look at {MARKUP}")]
    replies = answers.drop_nulls("call_key").with_columns(
        stage=pl.lit("generate"),
        messages=pl.lit(message_packing.pack_messages(messages, [])),
        prompt_crc=message_packing.compute_checksum(messages),
        call=1,
        role=pl.lit("revise"),
    )
    critiques = replies.with_columns(
        pl.col("key") ^ 1,
        call=0,
        role=pl.lit("critique"),
        drawn=pl.lit(SECOND_MODEL),
        text=pl.format("Flaw {}.{}!", "seed", "step"),
        thinking=pl.lit("I ponder."),
    )
    writer.extend("calls", pl.concat([critiques, replies]))
    return answers


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    job = make_job(
        ["a", SECOND_MODEL, "mix"],
        ["self_refine", "rsa", "parallel"],
        benchmarks=[MARKUP, "sums"],
        mixes={"mix": {"models": ["a", SECOND_MODEL]}},
        name=MARKUP,
    )
    run = make_analysed_run(
        tmp_path_factory.mktemp("run"), job, ids=["<i>1</i>", "2"], text=MARKUP, before_analysis=add_calls
    )
    (run.directory / STATUS_FILE).unlink()  # The test's session left it in the state "running".
    return run


@contextmanager
def start_viewer(directory, *options):
    command = [sys.executable, "-m", "tts_async", "view", directory, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
        assert len(process.stderr.read().splitlines()) == 1


@pytest.fixture(scope="module")
def open_shared(tmp_path_factory):
    """A function that opens a browser or a page on its first call, and keeps it for later tests."""
    with ExitStack() as stack:
        yield cache(
            lambda opener, *args: stack.enter_context(opener(tmp_path_factory.mktemp("shared"), *args))
        )


@contextmanager
def open_page(temporary_directory, kind, run):
    if kind == "view":
        with start_viewer(run.directory) as url:
            yield url
    else:  # Copy the page, to check that it needs no other file.
        yield shutil.copyfile(write_report(run), temporary_directory / "report.html").as_uri()


@pytest.fixture(params=["report", "view"])
def page_url(request, run, open_shared):
    return open_shared(open_page, request.param, run)


@pytest.fixture(params=[browsers.open_chromium, browsers.open_firefox])
def tab(request, open_shared):
    """A browser tab. The test fails if the page logs an error or requests anything from another server."""
    tab = open_shared(request.param)
    tab.errors.clear()
    tab.resize_window(1280, 800)
    yield tab
    tab.navigate("goto", "about:blank")
    assert tab.errors == []


only_in_chromium = pytest.mark.parametrize("tab", [browsers.open_chromium], indirect=True)
IS_IN_VIEWPORT = "((box) => box.top >= 0 && box.top + 20 < innerHeight)(node.getBoundingClientRect())"
IS_FOCUSED = "node === document.activeElement"
PROBLEM_LINKS = "#problems tbody th a"


def has_length(length):
    return lambda values: len(values) == length


def wait_for_answer(tab, position, text=""):
    tab.wait_for(".answer-panel h2", [position])
    tab.wait_for("[aria-busy]", [])
    tab.wait_for(".reply:last-of-type", text)


def select_option(tab, label, option, screen="problems"):
    tab.wait_for(f'#{screen} [data-key="{label}"]')
    tab.evaluate_all(
        f'#{screen} [data-key="{label}"]',
        f'(node.value = "{option}", node.dispatchEvent(new Event("change")))',
    )


def press_tab_until_focused(tab, css, text="", key="Tab"):
    tab.wait_for(css, text=text)
    for _ in range(60):
        if tab.evaluate_all(css, IS_FOCUSED, text)[0]:
            return
        tab.press_keys(key)
    pytest.fail(f"The keyboard does not reach {css} {text}")


def test_browse_run(tab, page_url):
    tab.navigate("goto", page_url)
    check_summary_screen(tab)
    check_problem_filters(tab)
    check_text_rendering(tab)
    check_stuck_trajectory(tab)
    check_breakout(tab)
    check_url_restores_selection(tab)
    check_population_parents(tab)
    check_search(tab)
    check_finding_link(tab)
    check_solved_count_link(tab)
    check_narrow_screen(tab)


def check_summary_screen(tab):
    tab.wait_for("h1", [MARKUP])
    tab.wait_for(".headlines .verdict", lambda verdicts: "This run cannot tell." in verdicts)
    assert tab.evaluate_all("body", "getComputedStyle(node).backgroundColor") == ["rgb(22, 25, 29)"]
    tab.click(".endings .term")
    tab.wait_for("#definition", "The sequence of answers")
    tab.press_keys("Escape")
    tab.click(".panels a")
    tab.wait_for("#problems tbody tr:first-child .number", ["1 of 3", "0 of 3", "2 of 3", "0"])


def check_problem_filters(tab):
    select_option(tab, "Outcome", "Never solved")
    tab.wait_for(PROBLEM_LINKS, ["2"])
    select_option(tab, "Outcome", "All")
    tab.click(".sort", "level")
    tab.wait_for(PROBLEM_LINKS, ["<i>1</i>", "<i>1</i>", "2", "2"])
    select_option(tab, "level", "9")
    tab.navigate("reload")
    tab.wait_for(PROBLEM_LINKS, ["<i>1</i>"] * 2)
    tab.click(PROBLEM_LINKS)


def check_text_rendering(tab):
    wait_for_answer(tab, "Seed 0, state 3", "![a](picture.png) [b](other.html)")
    tab.wait_for(".question", MARKUP.removesuffix("amp;"))
    tab.wait_for(".grid thead", SECOND_MODEL)
    top, bottom = tab.evaluate_all(".reply mfrac mn", "node.getBoundingClientRect().toJSON()")
    assert top["y"] < bottom["y"] and abs(top["x"] - bottom["x"]) < 2
    assert tab.evaluate_all('.reply [notation="box"]', "getComputedStyle(node).borderTopStyle") == ["solid"]
    assert tab.evaluate_all(".reply mtext", "node.getBoundingClientRect().width > 5", "so") == [True]
    assert not tab.run_script(
        "return document.querySelector('.text :is(a, b, i, img, script)') || window.ran"
    )
    tab.click("button", "Previous answer")
    wait_for_answer(tab, "Seed 0, state 2", "deep")
    tab.wait_for(".reply .latex", r"\left(\frac{")
    tab.click("button", "Raw text")
    tab.click("button", "Next answer")
    wait_for_answer(tab, "Seed 0, state 3", f"{MARKUP} 0.3 {LATEX}")


def check_stuck_trajectory(tab):
    first_trajectory, row = ".trajectory:first-child", ".grid tbody tr:first-child"
    tab.wait_for(
        first_trajectory,
        "Seed 0: stuck. Entered an attractor at state 3 and ended in A, which contains no correct",
    )
    assert tab.evaluate_all(f"{first_trajectory} .cell.stuck") == [
        str(state) for state in range(3, STATE_COUNT + 1)
    ]
    assert tab.evaluate_all(f"{first_trajectory} .attractor-band.lettered") == ["A"] * (STATE_COUNT - 2)
    tab.wait_for(".graph", f"2 → 2: {2 * (STATE_COUNT - 3)} steps")
    assert tab.evaluate_all(f"{row} .counts b") == [*["1/3", "0/3", "2/3"] * 2, "2/3", "0/3", "1/3"]
    assert tab.evaluate_all(f"{row} .thumbnail b")[:3] == ["•", "•", ""]


def check_breakout(tab):
    assert tab.evaluate_all(".badge") == ["↑1"]
    tab.click(".badge")
    tab.wait_for(
        ".group li",
        f"{SECOND_MODEL} took over from a and moved from attractor A to an answer outside any attractor.",
    )
    tab.click(".group li button")
    wait_for_answer(tab, f"Seed 0, state {BREAKOUT_STATE}")
    assert tab.evaluate_all(".reply h3") == [
        f"Critique by {SECOND_MODEL}",
        f"Answer (revise) by {SECOND_MODEL}",
    ]
    assert tab.evaluate_all(".reply", IS_IN_VIEWPORT)[0]
    collapsed_sections = {
        "State 19 by a": f"0.{BREAKOUT_STATE - 1}",
        "Prompt": f"Look at {MARKUP}",
        "Thinking": "I ponder.",
    }
    for summary, text in collapsed_sections.items():
        tab.click("summary", summary)
        tab.wait_for(".answer-panel details", text, text=summary)


def check_url_restores_selection(tab):
    tab.navigate("reload")
    wait_for_answer(tab, f"Seed 0, state {BREAKOUT_STATE}", f"0.{BREAKOUT_STATE}")
    tab.click("button", "Next problem")
    tab.wait_for(".title h1", [f"2{MARKUP}"])
    assert tab.evaluate_all(".group h2") == ["Self-refine with mix"]
    tab.click(".answer", "Seed 0, state 5:")
    tab.navigate("goto", "about:blank")
    tab.navigate("go_back")
    wait_for_answer(tab, "Seed 0, state 5", "0.5")
    tab.navigate("go_back")
    wait_for_answer(tab, f"Seed 0, state {BREAKOUT_STATE}", f"0.{BREAKOUT_STATE}")


def check_population_parents(tab):
    tab.click(".grid button", "RSA (N=4 K=2), a:")
    tab.click(".answer", "Seed 0, state 3, slot 3")
    assert tab.evaluate_all(".answer.parent .cell") == ["0", "3"]
    tab.click("summary", "State 2, slot 0")
    tab.click("button", "Go to this answer")
    wait_for_answer(tab, "Seed 0, state 2, slot 0", "deep")
    tab.navigate("go_back")
    wait_for_answer(tab, "Seed 0, state 3, slot 3")


def check_search(tab):
    tab.click("nav a", "Search")
    tab.wait_for("#search .wide", [True], IS_FOCUSED)
    tab.press_keys(*"flaw 1.", "Enter")
    for hit_count in (40, 80):
        tab.wait_for("#search [role=status]", [f"{hit_count} matching replies so far."])
        tab.click("button", "Find more")
    tab.wait_for("#search [role=status]", [f"{4 * STATE_COUNT} matching replies in total."])
    assert len(set(tab.evaluate_all(".hits a", "node.href"))) == 4 * STATE_COUNT
    tab.click(".hits a", "seed 1, state 7")
    wait_for_answer(tab, "Seed 1, state 7", "1.7")
    assert tab.evaluate_all(".answer-panel mark") == ["Flaw 1."]
    tab.navigate("go_back")
    tab.wait_for(".hits li", has_length(4 * STATE_COUNT))


def check_finding_link(tab):
    tab.click("nav a", "Summary")
    tab.click(".findings li:last-child a", "on sums")
    tab.wait_for("#table-outcomes .highlighted", [True], IS_IN_VIEWPORT)
    assert tab.evaluate_all("#table-outcomes [aria-pressed=true]") == ["sums"]
    (export,) = tab.evaluate_all("#table-outcomes [download$=csv]", "node.href")
    with urlopen(export) as file:
        assert file.read().startswith(b"benchmark,method")


def check_solved_count_link(tab):
    tab.evaluate_all("#figure-solved_by", "node.scrollIntoView()")
    tab.wait_for("#figure-solved_by img", [True], "node.naturalWidth > 0")
    assert tab.evaluate_all("#figure-solved_by [download$=png]", "node.href") == tab.evaluate_all(
        "#figure-solved_by img", "node.src"
    )
    tab.click("a", "Only mix: 1")
    tab.wait_for("#problems tbody th", ["2sums"])


def check_narrow_screen(tab):
    fits_viewport = "node.scrollWidth <= innerWidth && innerWidth <= 500"  # Firefox's minimum width.
    tab.resize_window(380, 700)
    tab.click(PROBLEM_LINKS)
    tab.wait_for(".answer")
    assert not tab.evaluate_all(".answer-panel")
    tab.click(".answer", index=-1)
    wait_for_answer(tab, f"Seed 2, state {STATE_COUNT}")
    assert tab.evaluate_all(".reply", IS_IN_VIEWPORT)[0] and tab.evaluate_all("html", fits_viewport) == [True]
    answer_top, panel_top = tab.evaluate_all(
        ".answer[aria-current], .answer-panel", "node.getBoundingClientRect().top"
    )
    assert 0 < answer_top < panel_top
    tab.click("button", "Close")
    for screen in ("Summary", "Problems", "Search", "Tables"):
        tab.click("nav a", screen)
        tab.wait_for("nav [aria-current]", [screen])
        assert tab.evaluate_all("html", fits_viewport) == [True]
    assert (
        tab.wait_for("#table-claims .scroll", expression="(node.scrollLeft = 900, node.scrollLeft)")[0] > 50
    )
    assert tab.evaluate_all("#table-claims td", "node.getBoundingClientRect().x")[0] > 0


def test_keyboard_navigation(tab, page_url):
    tab.navigate("goto", page_url)
    for target in (("nav a", "Problems"), (PROBLEM_LINKS, "")):
        press_tab_until_focused(tab, *target)
        tab.press_keys("Enter")
    press_tab_until_focused(tab, ".grid [aria-pressed=true]")
    tab.press_keys("ArrowRight", "ArrowDown", "ArrowRight", "ArrowUp")
    tab.wait_for(".group h2", ["Self-refine with mix"])
    press_tab_until_focused(tab, ".answer[aria-current]")
    tab.press_keys("End", "ArrowDown", "ArrowLeft", "Enter")
    wait_for_answer(tab, f"Seed 2, state {STATE_COUNT - 1}", f"2.{STATE_COUNT - 1}")
    assert tab.evaluate_all(".panel-body", IS_FOCUSED) == [True]
    press_tab_until_focused(tab, "summary", "Prompt")
    tab.press_keys("Enter")
    tab.wait_for(".reply", "Look at")
    tab.press_keys("Escape")
    assert tab.evaluate_all(".answer[aria-current]", IS_FOCUSED) == [True]
    press_tab_until_focused(tab, ".group .caption .term", "attractor", "Shift+Tab")
    tab.press_keys("Enter")
    tab.wait_for("#definition", "rarely leave")


def test_problem_page_blocks_injected_script(tab, run):
    tab.navigate("goto", write_report(run, "sums/2").as_uri())
    wait_for_answer(tab, "Seed 0, state 3", "0.3")
    tab.collect_errors()
    assert tab.errors == []

    tab.run_script(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))"
    )

    tab.wait_for("body", "securitypolicyviolation", "errors.join()")
    assert tab.run_script("return window.ran") is None
    tab.collect_errors()
    tab.errors.clear()


@only_in_chromium
def test_filters_and_links(tab, page_url):
    tab.navigate("goto", f"{page_url}#/problems?benchmark=sums&find=LAST+words")
    tab.wait_for(PROBLEM_LINKS, ["2"])
    expected_problems = {
        "mix_only": ["2"],
        "primary_only": [],
        "switches": ["<i>1</i>", "2"],
        "all_stuck": [],
    }
    for outcome, problem_ids in expected_problems.items():
        tab.navigate("goto", f"{page_url}#/problems?benchmark=sums&method=self_refine&outcome={outcome}")
        tab.wait_for("#problems [role=status]", f"{len(problem_ids)} of 4")
        assert tab.evaluate_all(PROBLEM_LINKS) == problem_ids
    tab.click("nav a", "Tables")
    tab.click("#table-escapes td a", index=-1)
    tab.click(PROBLEM_LINKS)
    wait_for_answer(tab, f"Seed 0, state {BREAKOUT_STATE}")
    assert len(tab.evaluate_all(".group li", text=f"{SECOND_MODEL} changed 2 to 5 (incorrect)")) == 1

    problem_url = f"{page_url}#/problem?benchmark=sums&problem=2&method=self_refine"
    tab.navigate("goto", f"{problem_url}&model=mix&seed=1&step=9")
    wait_for_answer(tab, "Seed 1, state 9")
    assert not tab.evaluate_all("#link-notice")
    notices = {
        f"{problem_url}&model=mix&seed=1&state=9": "ignored: state. The link has no valid step",
        f"{problem_url}&model=other": "no experiment with the link's method and model",
        f"{problem_url}&seed=1&step=9": "matches several experiments",
        f"{page_url}#/problems?outcome=lost": "no outcome “lost”",
        f"{page_url}#/trajectory": "this page does not have",
    }
    for url, notice in notices.items():
        tab.navigate("goto", url)
        tab.wait_for("#link-notice", notice)

    tab.resize_window(380, 700)
    tab.navigate("goto", f"{problem_url}&model=mix&seed=2&step=9")
    wait_for_answer(tab, "Seed 2, state 9")
    tab.evaluate_all(".answer[aria-current]", "node.focus()")
    for _ in range(4):
        tab.press_keys("Tab")
        (focus_bottom,) = tab.evaluate_all(".main-column :focus", "node.getBoundingClientRect().bottom")
        assert 0 < focus_bottom <= tab.evaluate_all(".answer-panel", "node.getBoundingClientRect().top")[0]


@only_in_chromium
def test_linked_cell_and_header_are_visible_after_reload(tab, page_url):
    is_uncovered = (
        "((box) => node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)))"
        "(node.getBoundingClientRect())"
    )
    tab.resize_window(700, 400)
    tab.navigate("goto", f"{page_url}#/results")
    tab.click("#table-outcomes .tabs button", "sums")
    row_id = tab.evaluate_all("#table-outcomes tbody tr", "node.id")[-1]
    tab.navigate("goto", f"{page_url}#{row_id}/accuracy")
    tab.wait_for(".quoted", [True], is_uncovered)
    assert tab.evaluate_all("#table-outcomes thead th", is_uncovered)[0]

    tab.click("nav a", "Tables")
    tab.wait_for("[aria-busy]", [])
    (table_top,) = tab.evaluate_all(
        "#table-outcomes", "(node.scrollIntoView(), node.getBoundingClientRect().top)"
    )
    tab.navigate("reload")
    tab.wait_for(
        "#table-outcomes",
        lambda tops: tops and abs(tops[0] - table_top) < 3,
        "node.getBoundingClientRect().top",
    )
    assert tab.evaluate_all("#table-outcomes [aria-pressed=true]") == ["sums"]


@only_in_chromium
def test_tables_screen_is_readable(tab, run, open_shared):
    tab.navigate("goto", f"{open_shared(open_page, 'report', run)}#/results")
    tab.wait_for("#table-repetition", "exceeds 100 if the other is negative")

    mix, primary, parallel = (measure_figure_brightness(tab, colour) for colour in (ORANGE, BLUE, GREY))

    assert mix > 130 and mix >= min(primary, parallel)


def measure_figure_brightness(tab, colour):
    """Return the luma, from 0 to 255, that `colour` has in a figure in dark mode."""
    script = """
        const context = document.createElement("canvas").getContext("2d");
        context.filter = getComputedStyle(document.querySelector("figure img")).filter;
        context.fillStyle = colour;
        context.fillRect(0, 0, 1, 1);
        const [red, green, blue] = context.getImageData(0, 0, 1, 1).data;
        return 0.299 * red + 0.587 * green + 0.114 * blue;
    """
    return tab.run_script(script, colour=colour)


def test_panel_shows_program_diff_feedback_and_tool_calls(tab, tmp_path):
    tab.navigate("goto", write_report(make_code_run(tmp_path), "1").as_uri())
    tab.click(".answer", "Seed 0, state 2:")
    wait_for_answer(tab, "Seed 0, state 2")

    tab.wait_for(".answer-panel header", "score −2.5")
    tab.wait_for(".reply h3", "Summary of the earlier answers by a")
    assert tab.evaluate_all(".reply:last-of-type pre") == [PROGRAM_TEMPLATE.format(step=2)]
    assert tab.evaluate_all(".reply:last-of-type .keyword") == ["def", "return"]
    assert tab.evaluate_all(".program .output") == [f"1 of 2 tests failed: {MARKUP}"]
    assert tab.evaluate_all(".tool-call pre") == ["print(1 < 2)\n", f"True {MARKUP}"]
    tab.click("summary", "Changes from state 1: +1 −1 lines")
    tab.wait_for(
        ".diff :is(.removed, .added)", ["-    return values[0] * 1\n", "+    return values[0] * 2\n"]
    )
    assert not tab.run_script("return document.querySelector('.panel-body :is(img, script)') || window.ran")


@pytest.fixture(scope="module")
def tree_run(tmp_path_factory):
    return make_tree_run(tmp_path_factory.mktemp("trees"))


def test_tree_leads_to_program_and_diff(tab, tree_run, open_shared):
    tab.navigate("goto", open_shared(open_page, "report", tree_run))
    assert len(tab.wait_for(".examples rect.plateau")) == 3
    assert len(tab.evaluate_all(".examples circle.switch")) == 3
    tab.click(".examples a", "tree with")
    wait_for_answer(tab, "Seed 0, attempt 4 at depth 3", "return 3")
    tab.wait_for(".tree", "Best score 3 at attempt 4 of 8. No improvement in the last 4 attempts.")
    assert len(tab.evaluate_all(".answer")) == 1
    tab.click("summary", "Changes from attempt 3 at depth 2")
    tab.wait_for(".diff :is(.removed, .added)", ["-    return 2\n", "+    return 3\n"])
    tab.click("summary", "Changes from")

    tab.evaluate_all(".answer", "node.focus()")
    moves = [
        ("ArrowLeft", "Seed 0, attempt 8 at depth 3"),
        ("ArrowUp", "Seed 0, attempt 2 at depth 2"),
        ("Home", "Seed 0, attempt 1 at depth 1"),
        ("ArrowDown", "Seed 0, attempt 2 at depth 2"),
        ("PageDown", "Seed 1, attempt 4 at depth 3"),
        ("ArrowDown", "Seed 1, attempt 6 at depth 4"),
    ]
    for key, position in moves:
        tab.press_keys(key)
        wait_for_answer(tab, position)
    tab.navigate("reload")
    wait_for_answer(tab, "Seed 1, attempt 6 at depth 4", "return 5")
    tab.wait_for(".panel-body", "Imported with the id <b>5")

    select_option(tab, "Colour", "Model", screen="problem")
    assert tab.evaluate_all(".tree .model-1", "node.getAttribute('d').match(/M/g).length") == [3, 3]
    # The centre of a tree's top edge is its root.
    tab.evaluate_all(
        ".plot-area",
        "((box) => node.dispatchEvent(new MouseEvent('click', "
        "{bubbles: true, detail: 1, clientX: box.x + box.width / 2, clientY: box.y})))"
        "(node.getBoundingClientRect())",
    )
    wait_for_answer(tab, "Seed 1, attempt 1 at depth 1", "return 0")

    tab.click(".grid button", "chain")
    assert tab.evaluate_all(".answer .score") == ["1", "2", "0.5", "3", "–", "2.5", "1.5", "0.25"]
    assert tab.evaluate_all(".answer b.score") == ["1", "2", "3"]
    assert "".join(tab.evaluate_all(".model-label")) == "ffpffpfp"
    assert len(tab.evaluate_all(".plot .plateau")) == len(tab.evaluate_all(".plot .switch")) == 1


@only_in_chromium
def test_fork_shows_prefix_beside_arms(tab, harness):
    run = make_fork_run(harness)
    with start_viewer(run.directory) as served_url:
        for url in (served_url, write_report(run).as_uri()):
            tab.navigate("goto", url)
            check_fork_screens(tab)


@only_in_chromium
def test_arm_has_a_new_best_score_only_if_it_beats_the_prefix(tab, harness):
    grader = "def score(final, problem):\n    return float(final) * (-1 if problem.id == 'p0' else 1)"
    url = write_report(make_fork_run(harness, grader)).as_uri()

    for problem, arm_score, expected in (("p0", "−1", ["−7", "−1"]), ("p1", "1", ["7"])):
        tab.navigate("goto", f"{url}#/problem?benchmark=p&problem={problem}&show=fork")
        tab.wait_for(".arms > :last-child .score", [arm_score, arm_score])
        assert tab.evaluate_all(".fork b.score") == expected


def check_fork_screens(tab):
    tab.wait_for(".forks tbody tr", "b 100.0% 0.0%a +100.0 points")
    assert len(tab.evaluate_all("h2", text="What frees a stuck trajectory?")) == 1
    tab.click(".forks tbody a")
    tab.wait_for("#problems tbody tr:first-child .number", ["–", "–", "–", "1 of 1"])
    tab.click(PROBLEM_LINKS)
    wait_for_answer(tab, "Seed 0, state 4", "return 1")
    assert tab.evaluate_all(".prefix .cell") == ["1", "2", "3"]
    assert tab.evaluate_all(".arms p") == ["a (control)did not recover", "brecovered"]
    assert tab.evaluate_all(".prefix .parent .cell") == ["3"]
    tab.click("summary", "State 3 by a")
    tab.wait_for(".panel-body details", "return 7")
    tab.click("summary", "Changes from state 3")
    tab.wait_for(".diff :is(.removed, .added)", ["-    return 7\n", "+    return 1\n"])

    tab.evaluate_all(".answer[aria-current]", "node.focus()")
    tab.press_keys("ArrowUp")
    wait_for_answer(tab, "Seed 0, state 4", "return 7")
    tab.press_keys("ArrowDown", "ArrowLeft")
    wait_for_answer(tab, "Seed 0, state 3", "return 7")
    tab.navigate("reload")
    tab.wait_for(".prefix [aria-current] .cell", ["3"])

    tab.click("nav a", "Problems")
    for outcome in ("All seeds of an experiment got stuck", "An arm of a fork recovered"):
        select_option(tab, "Outcome", "All ended correct")
        tab.wait_for(PROBLEM_LINKS, [])
        select_option(tab, "Outcome", outcome)
        tab.wait_for(PROBLEM_LINKS, has_length(6))


@only_in_chromium
def test_viewer_shows_each_state_of_live_run(tab, harness):
    """One viewer follows five processes, which between them go through every state."""
    harness.write_problems(3)
    harness.write_job(
        seeds=2, concurrency=2, price=PRICE_SETTING, experiment='method = "self_refine"\nstates = 6'
    )
    reply, mode, max_replies = r"It is \(\boxed{2}\).", "hold", 8

    async def make_reply(body):
        if mode == "overflow" and body["seed"] == harness.server.requests[0]["seed"]:
            return make_error_response(400, "This model's maximum context length is 4000 tokens.")
        while mode == "hold" and len(first_server.requests) > max_replies:
            await asyncio.sleep(0.02)
        return make_error_response(429, "Rate limit exceeded") if mode == "limit" else reply

    def start_run(command, server, budget_usd):
        server.script = make_reply
        harness.write_job(url=server.url, top=f"budget_usd = {budget_usd}")
        return harness.start_command(command, "job.toml", "--out", harness.run_directory)

    def wait_for_state(title, notice_pattern=None):
        """Wait for `title` and a matching notice. An ended run must show the same in `status`."""
        tab.wait_for("#progress h1", [title])
        tab.wait_for("#live-status", title)
        notices = tab.wait_for(
            "#progress .notice", lambda texts: re.search(notice_pattern or "^$", " ".join(texts), re.DOTALL)
        )
        if title != "Generating":
            status_text = format_status(get_run_status(harness.run_directory))
            assert f": {title.lower()}, " in status_text and all(notice in status_text for notice in notices)

    with ExitStack() as stack:
        with start_scripted_server() as first_server:
            process = start_run("generate", first_server, 1)
            wait_until(lambda: len(first_server.requests) > 8)
            url = stack.enter_context(start_viewer(harness.run_directory, "--token", "--no-interim"))
            stack.callback(tab.navigate, "goto", "about:blank")
            tab.navigate("goto", f"{url}#/progress")
            wait_for_state("Generating")
            tab.wait_for("#progress", lambda texts: re.search(r"Spent \$0\.0\d+ of \$1\.00", texts[0]))
            tab.click("#progress .hits a")
            (position,) = tab.wait_for(".answer-panel h2")
            box_count = len(tab.evaluate_all(".answer"))
            max_replies = 22
            tab.wait_for(".answer", lambda boxes: len(boxes) > box_count)
            wait_for_answer(tab, position, "It is")
            tab.click("nav a", "Progress")
            tab.wait_for("#progress h1")
            mode = "limit"
            wait_for_state("Generating", "Endpoint e (limits|rejects) .* model-a")
        wait_for_state("Generating", "has not served model-a since")
        process.send_signal(signal.SIGINT)
        wait_for_state("Interrupted", "the same command resumes the run")
        process.wait(60)

        mode = "hold"
        process = start_run("generate", harness.server, 1)
        wait_until(lambda: harness.server.requests)
        process.kill()
        process.wait()
        wait_for_state("Killed", "the command that started the run resumes it")

        mode = "overflow"  # The next process's first call fails.
        harness.server.requests.clear()
        assert start_run("generate", harness.server, 0.21).wait(120) == 3
        wait_for_state("Out of budget", "Raise budget_usd to continue")
        tab.click(".failures a")
        tab.wait_for(".panel-body .notice", "maximum context length")
        tab.wait_for(".trajectory strong", lambda titles: "failed" in "".join(titles))
        tab.click("nav a", "Search")
        tab.wait_for("#search .wide", [True], IS_FOCUSED)
        tab.press_keys(*"boxed", "Enter")
        tab.wait_for("#search [role=status]", "in total")

        mode = "answer"
        process = start_run("generate", harness.server, 1)
        tab.wait_for("#search [role=status]", lambda texts: int(texts[0].split()[0]) >= 40)
        assert process.wait(120) == 0
        tab.click("nav a", "Progress")
        wait_for_state("Complete")
        tab.click("nav a", "Tables")
        tab.wait_for("#table-usage tbody", "$0.33")
        harness.write_problems(4)
        start_run("generate", harness.server, 1)
        tab.wait_for("#table-usage tbody", "$0.44")
