"""The tutorials as they are, which choose GPUs if there are any. Their own asserts check the numbers."""

import nbclient
import nbformat
import pytest

import chaos
from gpus import GPUS, needs_a_gpu
from support import ROOT

pytestmark = needs_a_gpu


@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", ["01-quick-start", "03-when-things-go-wrong"])
def test_it_runs_on_cuda_over_nccl(name, tmp_path):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    if GPUS < 4:  # ranks that share a GPU would choose gloo
        notebook.cells[1].source += " --backend nccl"
    proof = "%ddp assert dist.get_backend() == 'nccl' and next(model.parameters()).is_cuda"
    notebook.cells.insert(-1, nbformat.v4.new_code_cell(proof))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "suspect" not in str([cell.get("outputs") for cell in notebook.cells])


@pytest.mark.timeout(240)
def test_random_faults_leave_the_weights_of_a_run_with_none(kernel):
    assert chaos.play(kernel, rounds=7, seed=0, options="--backend nccl").keys() == chaos.FAULTS.keys()
