"""After any file corruption, the next run produces the correct answers or names the corrupt file."""

import asyncio
import json
import shutil
from random import Random

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.harness import PRICE_SETTING, JobHarness, read_answer_texts, start_scripted_server, wait_until
from tests.store.helpers import copy_fixture, open_writer
from tts_async import Halted, InputError, open_run
from tts_async.commands.show import find_trajectory
from tts_async.store import append_table, manifest
from tts_async.store.files import CorruptFileError
from tts_async.store.schemas import FORMAT_VERSION

USD_PER_CALL = 0.005


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A harness with a finished run in `complete`, and a killed run with parts and journals in `killed`."""
    with start_scripted_server() as server, pytest.MonkeyPatch.context() as patch:
        harness = JobHarness(tmp_path_factory.mktemp("study"), server)
        harness.write_problems(2)
        harness.write_job(
            price=PRICE_SETTING,
            top="budget_usd = 9",
            experiment='method = ["self_refine", "reasoning_cache"]\nstates = 2',
        )
        patch.setattr(append_table, "PART_BYTES", 500)
        asyncio.run(harness.run_job(out=harness.directory / "killed"))
        harness.edit_job("states = 2", "states = 5")
        harness.complete_run = asyncio.run(harness.run_job("analyze", out=harness.directory / "complete")).run
        server.requests = []
        server.script = lambda body: asyncio.sleep(60) if len(server.requests) > 15 else None
        process = harness.start_command("generate", harness.job_path, "--out", "killed")
        wait_until(lambda: open_run(harness.directory / "killed").calls().collect().height == 12 + 15)
        process.kill()
        process.communicate()
        server.script = lambda body: None
        yield harness


def copy_run(study, name, tmp_path):
    return shutil.copytree(study.directory / name, tmp_path / "run")


def assert_run_is_complete(study, run):
    assert read_answer_texts(run) == read_answer_texts(study.complete_run)
    answers, calls = run.answers().collect(), run.calls().collect()
    assert answers["call_key"].is_in(calls["key"].implode()).all()
    assert calls["key"].is_unique().all()


@pytest.mark.parametrize("seed", range(24))
async def test_corrupted_run_resumes_or_names_file(study, tmp_path, seed):
    rng = Random(seed)
    is_finished = seed % 4 == 0
    run_directory = copy_run(study, "complete" if is_finished else "killed", tmp_path)
    files = sorted(path for path in run_directory.rglob("*") if path.is_file() and path.stat().st_size)
    corrupted_paths = rng.sample(
        [path for path in files if path.name != manifest.BACKUP_FILE], rng.randint(1, 5)
    )
    for path in corrupted_paths:
        data = path.read_bytes()
        start = rng.randrange(len(data))
        stop = rng.choice([len(data), rng.randint(start, len(data))])
        path.write_bytes(data[:start] + rng.choice([b"", bytes(stop - start) + data[stop:]]))

    for _ in range(len(corrupted_paths) + 1):
        try:
            result = await study.run_job("analyze" if is_finished else "generate", out=run_directory)
            break
        except CorruptFileError as error:  # Follow the error's advice.
            (named_path,) = (path for path in corrupted_paths if str(error).startswith(f"{path} is damaged"))
            shutil.copy(
                run_directory / manifest.BACKUP_FILE, named_path
            ) if named_path.name == manifest.MANIFEST_FILE else named_path.unlink()
    assert result.incomplete_error is None
    assert_run_is_complete(study, result.run)
    if is_finished:
        coverages = [run.metrics().filter(metric="coverage") for run in (result.run, study.complete_run)]
        assert coverages[0].equals(coverages[1])


async def test_answers_with_lost_calls_are_kept_and_charged(study, tmp_path):
    run_directory = copy_run(study, "killed", tmp_path)
    answers = open_run(run_directory).answers().collect().height
    (journal,) = run_directory.glob("calls/journal*")
    journal.write_bytes(journal.read_bytes()[:900].ljust(journal.stat().st_size, b"\0"))
    run = (await study.run_job(out=run_directory)).run
    assert_run_is_complete(study, run)
    assert len(study.server.requests) == 2 * (20 - answers)
    spend = json.loads((run_directory / "status.json").read_text())["spend"]
    assert spend["usd"] + spend["unconfirmed_usd"] >= (12 + 15 + len(study.server.requests)) * USD_PER_CALL
    assert f"{journal} was damaged" in (run_directory / "log.jsonl").read_text()


async def test_duplicated_journal_lines_count_once(study, tmp_path):
    run_directory = copy_run(study, "killed", tmp_path)
    before = (
        open_run(run_directory).answers().collect().height,
        open_run(run_directory).compute_unconfirmed_usd(),
    )
    for journal in run_directory.glob("*/journal*"):
        journal.write_bytes(journal.read_bytes() * 2)
    assert (
        open_run(run_directory).answers().collect().height,
        open_run(run_directory).compute_unconfirmed_usd(),
    ) == before
    result = await study.run_job(out=run_directory)
    assert result.incomplete_error is None
    assert_run_is_complete(study, result.run)


@pytest.mark.slow
async def test_descendants_and_grades_of_lost_answer_are_regenerated(harness):
    harness.write_job(experiment='method = "self_refine"\nstates = 1')
    harness.server.script = lambda body: "\\boxed{1}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(append_table, "PART_BYTES", 1)
        await harness.run_job()
        harness.write_job(experiment='method = "self_refine"\nstates = 3')
        assert (await harness.run_job("grade")).run.answers().collect()["correct"].all()
    for table in ("answers", "calls"):
        (harness.run_directory / table / "part-000000.parquet").unlink()

    harness.server.script = lambda body: "\\boxed{2}"
    answers = (await harness.run_job("grade")).run.answers().collect()
    assert answers.select("text", "correct").rows() == [("\\boxed{2}", False)] * 3
    assert len(list(harness.run_directory.glob("retired/*/answers/*.parquet"))) == 1


async def test_reader_names_corrupt_part(study, tmp_path):
    run_directory = copy_run(study, "complete", tmp_path)
    (part := run_directory / "answers/part-000000.parquet").write_bytes(b"")
    with pytest.raises(InputError, match=f"{part} is damaged"):
        open_run(run_directory).answers()


async def test_moved_run_directory_keeps_responses(harness):
    harness.write_job(experiment='method = "parallel"\npopulation = 6', concurrency=1)
    moved = harness.directory / "moved"

    def move_run_directory(body):
        if len(harness.server.requests) == 3:
            harness.run_directory.rename(moved)

    harness.server.script = move_run_directory
    with pytest.raises(Halted, match="was moved or deleted") as stop:
        await harness.run_job()
    assert (stop.value.exit_code, harness.run_directory.exists()) == (3, False)
    assert open_run(moved).answers().collect().height == len(harness.server.requests)


@pytest.mark.slow
@settings(
    derandomize=True, max_examples=8, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.text(min_size=1), st.sampled_from([1, 300, 20_000]))
@example('\0\r\n\u2028"\\{{question}}🙂', 100_000)
def test_arbitrary_response_text_round_trips(study, tmp_path_factory, text, repeat_count):
    assert_response_round_trips(
        JobHarness(tmp_path_factory.mktemp("reply"), study.server), f"[{text * repeat_count}]"
    )


@pytest.mark.slow
def test_response_near_64_mb_limit_round_trips(harness):
    assert_response_round_trips(harness, Random(0).randbytes(31 << 20).hex())


def assert_response_round_trips(harness, response):
    harness.write_job(experiment='method = "self_refine"\nstates = 2')
    harness.server.script = lambda body: response if len(harness.server.requests) == 1 else "\\boxed{1}"
    try:
        result = asyncio.run(harness.run_job())
    finally:
        harness.server.script = lambda body: None
    assert result.run.answers().sort("step").collect()["text"].to_list() == [response, "\\boxed{1}"]
    trajectory = asyncio.run(find_trajectory(harness.run_directory, {}, None))
    sent = [body["messages"][0]["content"] for body in harness.server.requests]
    assert [call["messages"][0].content for call in trajectory.calls] == sent


def test_newer_format_is_not_reported_as_corrupt(tmp_path):
    run_directory = copy_fixture(2, tmp_path / "study") / "run"
    path = run_directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    (run_directory / "plan.parquet").write_bytes(b"a future encoding")
    with pytest.raises(InputError, match="newer tts-async"):
        open_writer(run_directory)
