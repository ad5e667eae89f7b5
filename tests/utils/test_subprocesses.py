import os
import select
import subprocess
import sys

import pytest

from tts_async.utils.subprocesses import run_module

# Every process inherits the parent's stdout, so that pipe reaches EOF only when all of them have exited.
WORKER_SOURCE = """
import sys, time

def idle():
    print("working", flush=True)
    time.sleep(30)

def hold_the_gil():
    print("working", flush=True)
    sum(range(3 * 10**9))

if __name__ == "__main__":
    hold_the_gil() if sys.platform == "linux" else idle()
"""
PARENT_SOURCES = {
    "server": """
import anyio
from tts_async.utils.subprocesses import run_module

async def main():
    async with run_module("work", stdout=None):
        await anyio.sleep(30)

anyio.run(main)
""",
    "joblib": """
import joblib, work
from tts_async.utils.subprocesses import exit_with_parent

joblib.Parallel(2, initializer=exit_with_parent)([joblib.delayed(work.idle)()])
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PARENT_SOURCES)
def test_children_exit_when_parent_is_killed(kind, tmp_path):
    (tmp_path / "work.py").write_text(WORKER_SOURCE)
    command = [sys.executable, "-c", PARENT_SOURCES[kind]]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as parent:
        assert parent.stdout.readline() == b"working\n"
        parent.kill()
        assert select.select([parent.stdout], [], [], 10)[0], "a child is still running"
        assert parent.stdout.read() == b""


async def test_module_runs_in_new_session_and_exits_with_block(tmp_path):
    (tmp_path / "work.py").write_text(WORKER_SOURCE)
    async with run_module("work", env={"PYTHONPATH": str(tmp_path)}) as process:
        assert (await process.stdout.receive()).startswith(b"working")
        assert os.getsid(process.pid) != os.getsid(0)
    assert process.returncode is not None
