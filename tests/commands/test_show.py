import os

import pytest

from tests.harness import get_prompt
from tts_async import InputError
from tts_async.cli.formatting import format_trajectory
from tts_async.commands.show import find_trajectory


async def test_show_prints_prompts_as_sent(harness):
    harness.write_job(models='["mix"]', experiment='method = "rsa"\nstates = 3\npopulation = 3\nparents = 2')
    await harness.run_job()
    trajectory = await find_trajectory(harness.run_directory, {"problem": "p0"}, None)
    sent_prompts = sorted(map(get_prompt, harness.server.requests))
    assert sorted(call["messages"][0].content for call in trajectory.calls) == sent_prompts
    assert all(prompt in format_trajectory(trajectory) for prompt in sent_prompts)
    with pytest.raises(InputError, match="p0"):
        await find_trajectory(harness.run_directory, {"problem": "p9"}, None)


@pytest.mark.slow
async def test_show_escapes_unicode_in_ascii_locale(harness):
    harness.server.script = lambda body: "\u221a2"
    await harness.run_job()
    result = harness.run_command(
        "show", harness.run_directory, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, "\\u221a2" in result.stdout) == (0, True)
