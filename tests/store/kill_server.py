"""Runs store commands in processes that SIGKILL themselves before their N-th change to the file system.

Each process is forked from a server that has already imported the package, which saves about a second a kill.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tts_async import InputError
from tts_async.commands.drop import DropSelection, drop_groups, find_groups, undo_drop
from tts_async.commands.merge import merge_runs
from tts_async.config.loader import load_job
from tts_async.config.shard import Shard
from tts_async.pipeline.runner import run_job
from tts_async.session.inputs import read_inputs

COMPLETED, REFUSED, KILLED = 0, 2, -signal.SIGKILL


def run_command(name, directory, argument=None):
    """Run a command on the run in `directory`, and return COMPLETED or REFUSED."""
    directory = Path(directory)
    try:
        match name:
            case "generate":
                shard = argument["shard"] and Shard.parse(argument["shard"])
                inputs = read_inputs(load_job(Path(argument["job"])), shard=shard)
                assert asyncio.run(run_job(inputs, directory, "generate")).incomplete_error is None
            case "drop":
                drop_groups(directory, find_groups(directory, DropSelection(**argument)))
            case "undo":
                undo_drop(directory)
            case "merge":
                merge_runs([Path(source) for source in argument], directory)
    except InputError as error:
        print(f"  refused: {error}", file=sys.stderr)
        return REFUSED
    return COMPLETED


@contextmanager
def start_kill_server():
    """Yield a function of a change count and `run_command`'s arguments, which returns the exit status."""
    command_line = [sys.executable, "-m", "tests.store.kill_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command_line, cwd=Path(__file__).parents[2], **pipes) as server:

        def run_and_kill(change_count, *command):
            print(json.dumps([change_count, command], default=str), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run_and_kill


def install_kill_hook(change_count):
    counter = count()

    def wrap_function(function):
        def call_or_kill(*arguments, **options):
            if next(counter) >= change_count:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call_or_kill

    for name in ("replace", "unlink", "rmdir", "write"):
        setattr(os, name, wrap_function(getattr(os, name)))


def serve_requests():
    for line in sys.stdin:
        change_count, command = json.loads(line)
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            install_kill_hook(change_count)
            try:
                os._exit(run_command(*command))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    serve_requests()
