"""What `plan`, `check` and `run` print about the problems before any call is made."""

import json

from tts_async.cli.formatting import format_plan
from tts_async.commands.check import check_job
from tts_async.commands.plan import plan_job
from tts_async.config.loader import load_job
from tts_async.pipeline.runner import RunOptions


async def test_preview_matches_sent_prompts(harness):
    row = {"id": "q", "question": "Which?", "choices": ["x", "y"], "answer": "y", "level": 3}
    (harness.directory / "problems.jsonl").write_text(json.dumps(row))
    (harness.directory / "terse").mkdir()
    (harness.directory / "terse/answer.txt").write_text("Briefly: {{question}}")
    terse_experiment = '[[experiments]]\nname = "terse"\nprompts = "terse"\nbenchmarks = "p"\nmodels = "a"'
    harness.write_job(
        models='["mix"]',
        experiment=f'method = "parallel"\npopulation = 9\n{terse_experiment}\nmethod = "direct"',
    )
    harness.edit_job('"model-a",', '"model-a", system = "Be exact.", prompt_suffix = " /quick",')
    plan, check_preview = await plan_job(load_job(harness.job_path), None), []
    await check_job(load_job(harness.job_path), check_preview.append)
    *prompts, notes = plan.preview
    assert check_preview == plan.preview and notes in format_plan(plan)
    assert notes.startswith("p: Columns not sent to the model: 'level'")
    assert [prompt.splitlines()[0].rpartition(" ")[2] for prompt in prompts] == ["a", "b", "terse/a"]

    await harness.run_job()
    sent_chats = {
        "".join(f"{message['role']}:{message['content']}" for message in body["messages"])
        + "gold: Bgrader: choice"
        for body in harness.server.requests
    }
    previewed_chats = {"".join(line.strip() for line in prompt.splitlines()[1:]) for prompt in prompts}
    assert previewed_chats == {chat.replace("\n", "") for chat in sent_chats}


async def test_missing_gold_is_reported_before_first_call(harness):
    harness.write_problems(2, gold="")
    messages = []

    class RecordingDisplay:
        def show_message(self, text):
            messages.append((text, len(harness.server.requests)))

        def __getattr__(self, name):
            return lambda *_: None

    await harness.run_job(options=RunOptions(RecordingDisplay()))
    assert [call_count for text, call_count in messages if "no gold answer for 2 of 2" in text] == [0]
