import gc
import os
from contextlib import closing
from pathlib import Path

import pytest

# Containers often set this, which makes each of the hundreds of test subprocesses recompile its imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    """Stop the garbage collector from rescanning the imported libraries."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def shared():
    """The directory of public benchmark data next to the checkout. The test skips without it."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the public benchmark files in ../shared/data")
    return directory


@pytest.fixture
def harness(tmp_path):
    """A job in a temporary directory, with a scripted server."""
    from tests.harness import JobHarness, start_scripted_server

    with start_scripted_server() as server, closing(JobHarness(tmp_path, server)) as harness:
        yield harness


@pytest.fixture(autouse=True, scope="session")
def _isolate_state_directory(tmp_path_factory):
    """Keep the record of trusted files out of the user's home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _raise_warnings_in_subprocesses(request):
    """Extend `filterwarnings = error` to child processes, except for third-party model servers."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("local", "real_servers"):
            patch.setenv("PYTHONWARNINGS", "error")
        yield
