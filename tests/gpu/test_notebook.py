"""The CUDA notebook, in a real Jupyter kernel. It needs TVM's compiler."""

import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.gpu


def test_every_cell_computes(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "6-cuda.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if "stand_in.real_frameworks" in sys.modules:
        verdict = "from stand_in import gpu\nassert gpu.take_violations() == []"
        notebook.cells.insert(0, nbformat.v4.new_code_cell("import stand_in.real_frameworks"))
        notebook.cells.append(nbformat.v4.new_code_cell(verdict))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    printed = ["".join(out.get("text", "") for out in cell.outputs) for cell in cells]
    assert all(cell.outputs for cell in cells)
    assert "[1., 2., 3., 4.]" in printed[1]
    assert "[1., 3., 5., 7.]" in printed[2]
    assert "[42., 42., 42., 42.]" in printed[4]
