"""The example notebook, executed in real Jupyter kernels."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tts_async import open_run

pytestmark = pytest.mark.slow

NOTEBOOK = Path(__file__).parents[1] / "examples/study.ipynb"


def execute_cells(notebook, directory):
    """Run `notebook` in a new kernel, and return the outputs of each code cell."""
    NotebookClient(notebook, resources={"metadata": {"path": directory}}, allow_errors=True).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def test_notebook_resumes_after_kernel_restart(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS")  # The kernel is not our code.
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    shortened = nbformat.read(NOTEBOOK, 4)
    shortened.cells[2].source = shortened.cells[2].source.replace('"states": 6', '"states": 2')
    del shortened.cells[3]
    execute_cells(shortened, tmp_path)
    first_calls = open_run(tmp_path / "runs/notebook").calls().select("key", "time").collect().rows()
    assert len(first_calls) == 8 * 3 * (2 + 3)

    notebook = nbformat.read(NOTEBOOK, 4)
    edited = notebook.cells[1].source.replace("await previous[0])", "str(await previous[0])[:9])")
    notebook.cells.append(nbformat.v4.new_code_cell(f"{edited}\n{notebook.cells[2].source}"))
    _, (progress, findings), (figure,), (*_, error) = execute_cells(notebook, tmp_path)

    calls = open_run(tmp_path / "runs/notebook").calls().select("key", "time").collect().rows()
    assert len(calls) == 8 * 3 * (6 + 11) and set(first_calls) < set(calls)
    assert '<progress value="288" max="288"' in progress.data["text/html"]
    assert "<td>Doubt</td>" in findings.data["text/html"]
    assert "image/png" in figure.data and (tmp_path / "accuracy.pdf").is_file()
    assert error.ename == "InputError" and "Doubt" in error.evalue

    plotted = open_run(tmp_path / "runs/notebook").plot_curves("accuracy_by_state")
    plotted.draw_without_rendering()
    interval_markers = plotted.axes[0].collections[-1]
    positions = interval_markers.get_offset_transform().transform(interval_markers.get_offsets())
    assert plotted.axes[0].bbox.x1 < positions[:, 0].max() < plotted.bbox.x1
