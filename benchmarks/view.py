"""Time `tts-async view` in Chromium on a run of the paper's size and a large tree, and on a live run."""

import argparse
import asyncio
import re
import shutil
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from playwright.async_api import Browser, Page, async_playwright

from benchmarks.harness import (
    FOUR_KB,
    fetch_verified_stats,
    format_verdict,
    measure_command,
    measure_generate,
    print_table,
    write_job,
    write_problems,
)
from benchmarks.importing import write_tree
from benchmarks.report import COMMAND, build_and_analyze
from tts_async.config.simulator import ModelBehaviour, SimulatorSettings
from tts_async.simulator.server import serve_simulator

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
SAMPLED_PROBLEMS = 40
# The first two occur in random replies, and the last occurs in none.
SEARCHES = {
    "a common phrase": "by symmetry",
    "a formula": r"\frac{17}{23",
    "absent text": "zebra",
}
TREE_TRIALS = 5
# The second callback runs after the first one's frame has been drawn.
WAIT_FOR_PAINT_SCRIPT = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
STATES = 30
# The server's latency in seconds and the problem count. Each takes about a minute.
REGIMES = {"waits for the server": (0.25, 1000), "is limited by its own CPU": (0.0, 2000)}


@asynccontextmanager
async def open_viewer(
    browser: Browser, directory: Path, screen: str
) -> AsyncIterator[tuple[Page, psutil.Process, float]]:
    """Yield a page showing `screen`, the viewer's process, and the time at which that process started."""
    async with await browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        page.set_default_timeout(300_000)
        started_at = time.monotonic()
        viewer = await asyncio.create_subprocess_exec(
            COMMAND, "view", directory, "--port", "0", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        try:
            assert viewer.stdout
            await page.goto(f"{(await viewer.stdout.readline()).decode().strip()}#/{screen}")
            yield page, psutil.Process(viewer.pid), started_at
        finally:
            viewer.terminate()
            await viewer.wait()


async def time_until_rendered(page: Page, action: Awaitable[object], selector: str) -> float:
    """Return the seconds from `action` until `page` is idle and has rendered `selector`."""
    started_at = time.monotonic()
    await action
    ready = "(css) => document.querySelector(css) && !document.querySelector('[aria-busy]')"
    await page.wait_for_function(ready, arg=selector, polling="raf")
    return time.monotonic() - started_at


def navigate_to(page: Page, fragment: str) -> Awaitable[object]:
    """Set the URL's `fragment`. The result resolves when the page handles the change."""
    return page.evaluate(
        "(to) => new Promise((done) => (onhashchange = () => done(), location.hash = to))",
        fragment,
    )


def format_row(label: str, seconds: list[float], max_seconds: float | None = None) -> list[str]:
    target = format_verdict(f"{max_seconds:g} s", max(seconds) <= max_seconds) if max_seconds else ""
    return [label, f"{median(seconds):.2f}", f"{max(seconds):.2f}" if seconds[1:] else "", target]


async def measure_navigation(browser: Browser, directory: Path) -> list[list[str]]:
    async with open_viewer(browser, directory, "summary") as (page, viewer, started_at):
        await page.wait_for_selector(".verdict")
        rows = [format_row("From the command to the first page", [time.monotonic() - started_at], 2)]
        rows.append(
            format_row(
                "The table of problems",
                [await time_until_rendered(page, navigate_to(page, "#/problems"), "tbody a")],
            )
        )
        while await page.get_by_role("button", name="Show more").count():
            await page.get_by_role("button", name="Show more").click()
        fragments = await page.locator("#problems tbody a").evaluate_all("(all) => all.map((a) => a.hash)")
        problems, steps = [], []
        for fragment in Random(0).sample(fragments, min(SAMPLED_PROBLEMS, len(fragments))):
            problems.append(await time_until_rendered(page, navigate_to(page, fragment), ".reply math"))
            step = page.evaluate("document.querySelectorAll('.answer')[100].click()")
            steps.append(await time_until_rendered(page, step, ".reply math"))
        rows.append(format_row(f"A problem and its first step, {len(problems)} at random", problems, 0.5))
        rows.append(format_row("Another step of it", steps))
        for label, text in SEARCHES.items():
            await navigate_to(page, "#/search?text=")
            await page.locator("#search .wide").fill(text)
            result_selector = "#search .hits li" if text != "zebra" else "#search > p:last-child:empty"
            seconds = await time_until_rendered(page, page.keyboard.press("Enter"), result_selector)
            rows.append(format_row(f"Search for {label}", [seconds], 1 if text != "zebra" else None))
        rows.append(
            format_row(
                "The tables",
                [await time_until_rendered(page, navigate_to(page, "#/results"), "#table-outcomes")],
            )
        )
        rows.append(
            format_row(
                "Progress",
                [await time_until_rendered(page, navigate_to(page, "#/progress"), "#progress .hits li")],
            )
        )
        peak_mb = (
            int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{viewer.pid}/status").read_text())[0]) * 1024 / 1e6
        )
    return [*rows, ["Peak memory, in MB", f"{peak_mb:,.0f}", "", format_verdict("1 GB", peak_mb < 1000)]]


async def measure_tree(browser: Browser, node_count: int) -> list[list[str]]:
    """Return the times to open an imported tree of `node_count` programs, and to move within it."""
    with TemporaryDirectory() as name:
        write_tree((directory := Path(name)) / "tree.jsonl", node_count)
        await measure_command([COMMAND, "import", "tree.jsonl", "--no-report", "--out", "run"], directory)
        await measure_command([COMMAND, "analyze", "run"], directory)
        async with open_viewer(browser, directory / "run", "problems") as (page, _, _):
            fragment = await page.locator("#problems tbody a").evaluate("(link) => link.hash")

            async def time_until_painted(action: Awaitable[object]) -> float:
                started_at = time.monotonic()
                await time_until_rendered(page, action, ".main-column:has(.marker) + * .reply pre")
                await page.evaluate(WAIT_FOR_PAINT_SCRIPT)
                return time.monotonic() - started_at

            openings = []
            for _ in range(TREE_TRIALS):
                if openings:
                    await time_until_rendered(page, navigate_to(page, "#/problems"), "tbody a")
                openings.append(await time_until_painted(navigate_to(page, fragment)))
            await page.locator(".marker").focus()
            moves = [await time_until_painted(page.keyboard.press("ArrowUp")) for _ in range(TREE_TRIALS)]
            zooms = [await time_until_painted(page.keyboard.press("+")) for _ in range(TREE_TRIALS)]
    return [
        format_row("The tree and its best program", openings, 1),
        format_row("The parent's program and diff", moves),
        format_row("Zooming in", zooms),
    ]


async def measure_live_run(browser: Browser | None, latency: float, problems: int) -> tuple[float, float]:
    """Return the seconds that `generate` takes, and the CPU seconds of the viewer's process tree."""
    settings = SimulatorSettings(default=ModelBehaviour(reply_chars=FOUR_KB, latency=latency))
    async with serve_simulator(settings, ["m"]) as url:
        with TemporaryDirectory() as name:
            write_problems(directory := Path(name), problems)
            write_job(
                directory, url, {"method": "self_refine", "states": STATES}, endpoint={"max_concurrency": 256}
            )
            generation, viewer_cpu_seconds = asyncio.ensure_future(measure_generate(directory)), 0.0
            while browser and not (generation.done() or (directory / "run/status.json").exists()):
                await asyncio.sleep(0.1)
            if browser:
                async with open_viewer(browser, directory / "run", "progress") as (page, viewer, _):
                    await page.wait_for_selector("#progress .hits li")
                    await generation
                    viewer_cpu_seconds = sum(
                        sum(item.cpu_times()[:4]) for item in (viewer, *viewer.children(recursive=True))
                    )
            seconds = (await generation).seconds
        await fetch_verified_stats(url, problems * (2 * STATES - 1))
    return seconds, viewer_cpu_seconds


async def measure_watching_overhead(browser: Browser, pair_count: int) -> list[list[str]]:
    rows = []
    for regime, sizes in REGIMES.items():
        trials = [
            [await measure_live_run(item, *sizes) for item in (None, browser)] for _ in range(pair_count)
        ]
        alone, watched = ([trial[side][0] for trial in trials] for side in (0, 1))
        slowdown = median(watched) / median(alone) - 1
        spans = [f"{median(item):.1f} ({min(item):.1f} to {max(item):.1f})" for item in (alone, watched)]
        viewer_cpu_seconds = f"{median(trial[1][1] for trial in trials):.1f}"
        rows.append(
            [regime, *spans, f"{slowdown:+.1%}", viewer_cpu_seconds, format_verdict("5%", slowdown < 0.05)]
        )
    return rows


async def main(directory: Path | None, node_count: int, pair_count: int) -> None:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS
        )
        header = ["In Chromium", "Seconds (median)", "At most", "Target"]
        if directory:
            print_table(
                "`view` on an analysed synthetic run", header, await measure_navigation(browser, directory)
            )
        if node_count:
            title = f"`view` on an imported tree of {node_count:,} programs"
            print_table(title, header, await measure_tree(browser, node_count))
        if pair_count:
            print_table(
                f"`generate` on the simulator, alone and watched in Chromium, {pair_count} times each",
                ["The run", "Seconds alone", "Watched", "Slower by", "CPU seconds of `view`", "Target"],
                await measure_watching_overhead(browser, pair_count),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="1 is the paper's 6,468 groups; 0 skips it")
    parser.add_argument("--run", type=Path, help="an analysed synthetic run to use, instead of building one")
    parser.add_argument("--nodes", type=int, default=10_000, help="in the imported tree; 0 skips it")
    parser.add_argument("--pairs", type=int, default=3, help="of live runs, one watched and one not")
    options = parser.parse_args()
    if not shutil.which("chromium"):
        raise SystemExit("This benchmark needs chromium on PATH.")
    with TemporaryDirectory() as temporary_directory:
        run = (
            options.run
            or (options.scale and build_and_analyze(Path(temporary_directory, "run"), options.scale, 4000))
            or None
        )
        asyncio.run(main(run, options.nodes, options.pairs))
