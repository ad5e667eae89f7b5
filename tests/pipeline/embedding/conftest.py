import pytest

from tests.harness import start_scripted_server
from tests.pipeline.embedding.harness import EmbeddingHarness


@pytest.fixture
def embedding(tmp_path):
    with start_scripted_server() as server:
        yield EmbeddingHarness(tmp_path, server)
