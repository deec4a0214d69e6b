"""Paths that users' scripts and pickles hold, and that must therefore outlive any change of layout."""

import pkgutil
import subprocess
import sys

import pytest

import nbddp

IN_PICKLES = {
    "nbddp.decentralized.accum_adam": "AccumAdam AccumAdamW",
    "nbddp.decentralized.buckets": "Bucket",
    "nbddp.decentralized.engine": "Engine _AllGradients _Pass",
    "nbddp.decentralized.exchange": "Exchange",
    "nbddp.decentralized.network": "Network Route",
    "nbddp.decentralized.recipes": "_CosineWithWarmup",
    "nbddp.decentralized.topology": "Edge Topology",
    "nbddp.decentralized.wrapper": "DecentralizedDataParallel",
    "nbddp.health.report": "Report Row",
    "nbddp.train.batchnorm": "CPUSyncBatchNorm",
    "nbddp.train.data": "EvaluationLoader Place TrainingLoader _EvaluationSampler _TrainingSampler",
    "nbddp.train.fetching": "Fetcher Order _Batches _Orders _WorkerStart _as_it_is",
}
IN_SCRIPTS = [
    "nbddp.cli.exported:Notebook",
    "nbddp.cli.exported:join",
    "nbddp.cli.exported:leave",
    "nbddp.cli.exported:write_file",
    "nbddp.cli.main:main",
    "nbddp.rank.main:run_rank",
]


def test_the_paths_in_scripts_and_pickles_resolve():
    in_pickles = [f"{module}:{name}" for module, names in IN_PICKLES.items() for name in names.split()]
    for path in [*IN_SCRIPTS, *in_pickles]:
        assert callable(pkgutil.resolve_name(path)), path


@pytest.mark.parametrize("path", ["nbddp.train.job:Job", "nbddp.train.checkpoint:save", "nbddp.train.checkpoint:load"])
def test_a_package_gives_its_public_name(path):
    assert pkgutil.resolve_name(path) is getattr(nbddp, path.partition(":")[2])


def test_the_notebook_and_the_command_import_no_torch():
    code = "import sys, nbddp.cli.main, nbddp.jupyter.magics; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
