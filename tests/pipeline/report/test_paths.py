import base64
import gzip
import re

import pytest

from tts_async.pipeline.report import artifacts


@pytest.mark.slow
async def test_report_has_no_absolute_paths(harness, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(artifacts, "render_chart", lambda chart, banner: {"png": b"-", "pdf": b"-"})
    method_path = tmp_path_factory.mktemp("alice") / "custom.py"
    method_path.write_text("""
from tts_async import Method

class Custom(Method):
    async def start(self, turn):
        1 / (turn.question != "Question 1?")
        return await turn.ask("answer")
""")
    harness.write_problems(2)
    harness.write_job(experiment=f'method = "{method_path}:Custom"\nstates = 1')

    page = (await harness.run_job("report")).report_path.read_text()

    documents = [
        gzip.decompress(base64.b64decode(data)) for data in re.findall(r'data-name=".*?">(.*?)<', page)
    ]
    text = page + b"".join(documents).decode()
    assert "custom.py, line 6: ZeroDivisionError" in text
    assert "&#34;problems.jsonl&#34;" in text
    assert str(tmp_path_factory.getbasetemp()) not in text
