"""Final answers that a custom grader extracts during generation."""

import os

import pytest

from tests.pipeline.generation.helpers import fail_requests_after, write_custom_method
from tts_async.pipeline.grading import process_pool
from tts_async.pipeline.runner import RunOptions

GRADER_TEMPLATE = """
import os, time
from tts_async import Grader

class Custom(Grader):
    def prepare(self):
        self.label = "prepared"

    def extract(self, text, finish_reason):
        if text == "real":
            {}
        return f"{{self.label}}-{{os.getpid()}}"

    def is_correct(self, final, problem):
        return True
"""
NOTE_FINAL = "return (await turn.ask('answer')).with_notes(final=turn.final({}))"


def write_grader(harness, statement="pass"):
    """Give the job a grader that executes `statement` for the server's replies, but not for mock replies."""
    (harness.directory / "grader.py").write_text(GRADER_TEMPLATE.format(statement))
    harness.write_job()
    harness.edit_job('"problems.jsonl"', '"problems.jsonl"\ngrader = "grader.py:Custom"')
    harness.server.script = lambda body: "real"


@pytest.fixture
def blocking_texts(monkeypatch):
    """The texts whose extraction blocked the event loop."""
    texts, run_task = [], process_pool.BlockingWorker.run_task

    def record_task(worker, task):
        texts.append(task.text)
        return run_task(worker, task)

    monkeypatch.setattr(process_pool.BlockingWorker, "run_task", record_task)
    return texts


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["answer", "type(answer)('built by the method')"])
async def test_turn_final_runs_prepared_grader_in_worker(harness, reply):
    write_custom_method(harness, NOTE_FINAL.format(reply))
    write_grader(harness)
    notes = (await harness.run_job()).run.answers().collect()["notes"].drop_nulls()
    worker_pids = notes.str.extract(r"prepared-(\d+)").cast(int).to_list()
    assert len(worker_pids) == 2
    assert os.getpid() not in worker_pids
    for pid in worker_pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.slow
async def test_model_replies_do_not_block_event_loop_in_run_or_resume(harness, blocking_texts):
    write_custom_method(
        harness,  # The dry run does not reach `turn.final`.
        "'real' in answer.text and (turn.final(answer), turn.final(await turn.ask('answer')));"
        "return await turn.ask('answer')",
    )
    write_grader(harness)
    fail_requests_after(harness, 2, script=lambda body: f"real {body['seed']}")
    await harness.run_job()
    harness.server.script = lambda body: f"real {body['seed']}"
    assert (await harness.run_job()).incomplete_error is None
    assert not [text for text in blocking_texts if text.startswith("real")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "expected_cause"),
    [("1 / 0", "grader.py, line 11: ZeroDivisionError"), ("time.sleep(60)", "exceeded its time limit")],
)
async def test_grader_failure_in_turn_final_fails_trajectory_until_fixed(
    harness, monkeypatch, statement, expected_cause
):
    monkeypatch.setattr(process_pool, "WALL_SECONDS", 1)
    write_custom_method(harness, NOTE_FINAL.format("answer"))
    write_grader(harness, statement)
    ((cause, message),) = (await harness.run_job()).run.failures().select("cause", "message").rows()
    assert cause == "method_error"
    assert expected_cause in message

    write_grader(harness)
    assert (await harness.run_job()).incomplete_error is None
    assert len(harness.server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"models": '["mix"]', "mix": 'policy = "escape"'},
        {"experiment": 'method = "self_refine"\nstates = 3\nstop = "agreement"'},
    ],
    ids=["policy", "early stopping"],
)
async def test_grader_failure_outside_method_is_reported_once(harness, blocking_texts, settings):
    messages = []

    class Display:
        show_message = messages.append

        def show_status(self, status):
            pass

    harness.write_job(**settings)
    write_grader(harness, "1 / 0")
    assert (await harness.run_job(options=RunOptions(Display()))).incomplete_error is None
    assert sum("ZeroDivisionError" in message for message in messages) == 1
    assert "ZeroDivisionError" in (harness.run_directory / "log.jsonl").read_text()
    assert blocking_texts == []


@pytest.mark.slow
async def test_dry_run_ignores_grader_failure_on_mock_reply(harness):
    write_custom_method(harness, NOTE_FINAL.format("answer"))
    write_grader(harness, "return 'parsed'\n        text.no_such_attribute")
    assert (await harness.run_job()).incomplete_error is None
