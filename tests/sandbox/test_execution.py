import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.harness import has_exited, wait_until
from tts_async import run_code
from tts_async.sandbox import execution
from tts_async.sandbox.execution import SandboxError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


def test_program_reads_stdin_and_writes_both_outputs():
    source = "import sys; print(len(sys.stdin.buffer.read())); print('é', file=sys.stderr); sys.exit(3)"
    result = run_code(source, "x" * 1_000_000)
    assert (result.stdout, result.stderr, result.exit_code) == ("1000000\n", "é\n", 3)
    assert not result.succeeded


def test_traceback_shows_only_the_program():
    result = run_code("x = 1\nx / 0")
    assert result.exit_code == 1 and result.stderr.count("File ") == 1
    assert "line 2" in result.stderr and "x / 0" in result.stderr


@pytest.mark.parametrize(
    "source",
    [
        "import numpy; print(numpy.linalg.det(numpy.eye(2)) > 0)",
        "import threading, time; threading.Thread(target=lambda: (time.sleep(0.05), print(True))).start()",
        "import asyncio; print(asyncio.run(asyncio.sleep(0, True)))",
        "import tempfile; f = tempfile.TemporaryFile('w+'); f.write('True'); f.seek(0); print(f.read())",
        "open('a', 'w').write('True'); print(open('a').read())",
        "import os; print(os.listdir() == [])",
        "out = open(1, 'w'); out.write('True\\n')",
        "import threading, time\nfor _ in range(60): threading.Thread(target=time.sleep, args=[0.1]).start()"
        "\nprint(True)",
        "import atexit; atexit.register(print, True)",
    ],
)
def test_ordinary_programs_run(source):
    result = run_code(source)
    assert result.stdout == "True\n" and result.succeeded, result.stderr


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("while True: pass", {"cpu_seconds": 0.2}),
        ("import time; time.sleep(30)", {"wall_seconds": 0.2}),
        ("while True: print('x' * 1000)", {"output_mb": 1}),
        ("for n in range(40): open(str(n), 'w').write('x' * 500_000)", {"disk_mb": 1}),
        (
            "import tempfile, time\nfiles = [tempfile.TemporaryFile() for _ in range(4)]\n"
            "for file in files: file.write(bytes(500_000))\ntime.sleep(10)",
            {"disk_mb": 1},
        ),
        ("for n in range(2000): open(str(n), 'w').close()", {"disk_mb": 1}),
        (
            "import threading\nfor _ in range(8): threading.Timer(30, print).start()",
            {"threads": 4},
        ),
    ],
)
def test_program_that_exceeds_a_limit_fails_alone(source, limit):
    with ThreadPoolExecutor(1) as threads:
        neighbour = threads.submit(run_code, "print(1)")
        result = run_code(source, **limit)
    assert [result.exceeded_limit] == list(limit) and len(result.stdout) <= 2**20
    assert neighbour.result().stdout == run_code("import os; print(1 + len(os.listdir()))").stdout == "1\n"


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """A file, a variable, a loopback port and a process, which an unconfined program can reach."""
    (tmp_path / "secret").write_text("secret")
    monkeypatch.setenv("SANDBOX_TEST_SECRET", "secret")
    execution._close_idle_supervisors()  # A new supervisor could inherit the variable.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield {"file": str(tmp_path / "secret"), "address": listener.getsockname(), "pid": os.getpid()}


FORBIDDEN_STATEMENTS = [
    "open({file!r}).read()",
    "os.listdir(os.path.dirname({file!r}))",
    "open({file!r} + '.new', 'w')",
    "os.chmod({file!r}, 0o600)",
    "os.utime({file!r})",
    "os.open({file!r}, os.O_TRUNC | 3)",
    "os.truncate({file!r}, 0)",
    "os.remove({file!r})",
    "os.environ['SANDBOX_TEST_SECRET']",
    "open('/proc/{pid}/environ').read()",
    "socket.create_connection({address!r})",
    "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {address!r})",
    "os.kill({pid}, 0)",
    "os.fork() or os._exit(0)",
    "os.posix_spawn(sys.executable, ['python', '-V'], {{}})",
    "resource.setrlimit(resource.RLIMIT_CPU, (5, 5))",
    "bytes(300 * 2**20)",
]


def test_forbidden_statements_fail_only_with_isolation(targets):
    statements = [statement.format(**targets) for statement in FORBIDDEN_STATEMENTS]
    source = f"""
import os, resource, socket, sys
for statement in {statements!r}:
    try:
        exec(statement)
        print("allowed:", statement, file=sys.stderr)
    except (OSError, KeyError, MemoryError, ValueError):
        print("denied:", statement, file=sys.stderr)
"""
    isolated = run_code(source, memory_mb=200)
    assert isolated.stderr.splitlines() == [f"denied: {statement}" for statement in statements]
    assert Path(targets["file"]).read_text() == "secret"
    plain = subprocess.run([sys.executable, "-W", "ignore", "-c", source], capture_output=True, text=True)
    assert plain.stderr.splitlines() == [f"allowed: {statement}" for statement in statements]


async def test_cancellation_ends_the_program(tmp_path, monkeypatch):
    execution._close_idle_supervisors()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    source = "import os, time; open(f'{os.getpid()}.pid', 'w'); time.sleep(50)"
    task = asyncio.create_task(execution.run_code_async(source))
    await asyncio.to_thread(wait_until, lambda: list(tmp_path.glob("*/*.pid")), 30)
    program = psutil.Process(int(next(tmp_path.glob("*/*.pid")).stem))
    task.cancel()
    await asyncio.to_thread(wait_until, lambda: has_exited(program) and execution._idle_supervisors, 30)
    execution._close_idle_supervisors()


def test_imprecise_kernel_cpu_limit_is_far_above_the_precise_one():
    source = "import resource; print(min(resource.getrlimit(resource.RLIMIT_CPU)))"
    assert int(run_code(source, cpu_seconds=10).stdout) >= 20


def test_random_numbers_are_the_same_in_every_program():
    outputs = {run_code("import random; print(random.random())").stdout for _ in range(2)}
    assert outputs == {"0.8444218515250481\n"}


def test_program_inherits_no_other_descriptors():
    source = "import os\nfor n in range(3, 100):\n try: os.fstat(n); print(n)\n except OSError: pass"
    assert run_code(source).stdout == ""


@pytest.mark.parametrize("victim_index", [0, 1, 2], ids=["caller", "supervisor", "program"])
def test_killed_process_ends_the_program_without_a_result(tmp_path, victim_index):
    program = "import time; open('started', 'w'); time.sleep(50)"
    command = [sys.executable, "-c", f"from tts_async import run_code; run_code({program!r})"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as caller:
        wait_until(lambda: list(tmp_path.glob("*/started")), 30)
        processes = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
        processes[victim_index].send_signal(signal.SIGKILL)
        error_output = caller.stderr.read()

    assert len(processes) == 3
    wait_until(lambda: all(map(has_exited, processes)), 30)  # Before the program would end by itself.
    if victim_index == 0:
        assert not list(tmp_path.iterdir())
    else:
        assert "SandboxError" in error_output


def test_unavailable_isolation_is_refused(monkeypatch, tmp_path):
    shutil.copytree(Path(execution.__file__).parent, tmp_path / "tts_async/sandbox")
    (tmp_path / "tts_async/__init__.py").touch()
    isolation = tmp_path / "tts_async/sandbox/isolation.py"
    isolation.write_text(
        isolation.read_text().replace("self._ruleset.apply()", "raise OSError('no Landlock')")
    )
    monkeypatch.setattr(execution, "__file__", str(tmp_path / "tts_async/sandbox/execution.py"))
    execution._close_idle_supervisors()
    with pytest.raises(SandboxError, match=r"no Landlock\nIt needs Linux 5\.13"):
        run_code(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()
