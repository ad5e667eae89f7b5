"""Realistic replies, graded from the server's response to the stored verdict with default settings."""

import json
import re
from pathlib import Path

import pytest
from aiohttp import web

from tests.harness import get_prompt

CASES = list(map(json.loads, (Path(__file__).parents[2] / "cases/grading.jsonl").read_text().splitlines()))


@pytest.mark.slow
async def test_realistic_replies_get_expected_verdicts(harness):
    rows = (
        {"id": index, "question": f"Case {index}. {case.get('question', '')}", "answer": case["gold"]}
        for index, case in enumerate(CASES)
    )
    (harness.directory / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def respond(body):
        case = CASES[int(re.search(r"Case (\d+)", get_prompt(body))[1])]
        choice = {"message": {"content": case["reply"]}, "finish_reason": case["finish_reason"]}
        return web.json_response({"choices": [choice]})

    harness.server.script = respond
    harness.write_job(experiment='method = "direct"')
    verdicts = dict(
        (await harness.run_job("grade")).run.answers().select("problem", "correct").collect().rows()
    )
    assert [case for index, case in enumerate(CASES) if verdicts[str(index)] is not case["correct"]] == []
