"""Where a rank's process begins and ends."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import sys

import numpy as np
import threadpoolctl
import torch

from nbddp import _boot, _torch
from nbddp._ipyparallel.engine import Engine
from nbddp.protocol.rank import STACK_SIGNAL, RankSpec
from nbddp.rank.shell.shell import RankShell
from nbddp.rank.worker import Worker


def preload(folder: str) -> None:
    """Import now what the user's first cell would, in a process that ranks will be forked from."""
    _torch.preload()
    _torch.move_templates(folder)
    gc.freeze()  # the collector would write to, and so copy, the pages that the ranks share


def run_rank(spec: RankSpec) -> None:
    if os.environ.get("OPENBLAS_NUM_THREADS") != str(spec.threads):  # NumPy was loaded before the GPUs were counted
        threadpoolctl.threadpool_limits(spec.threads, user_api="blas")
    os.environ.update(spec.env)
    sys.argv[:] = ["nbddp"]
    if "" not in sys.path:  # a notebook has the working directory there, but a script that drives ranks may not
        sys.path.append("")
    _torch.without.update(spec.without)
    _set_up_torch(spec)
    # Earlier cells leave garbage on the GPU, and a loader's worker that collected it would abort: it cannot call CUDA.
    os.register_at_fork(after_in_child=gc.freeze)
    stack_file = os.open(spec.log_path("stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack_file, all_threads=False)
    # What multiprocessing leaves behind when it is killed then goes with the cluster's folder, or by its name.
    leftovers = {"tempdir": spec.folder, "semprefix": "/" + os.path.basename(spec.folder)}
    multiprocessing.current_process()._config.update(leftovers)  # type: ignore[attr-defined]
    engine = Engine(spec.folder, spec.name, RankShell)
    _look_like_a_script(engine.shell)
    try:
        worker = Worker(spec, engine)
        _boot.follow_path_alone()
        worker.serve()
    finally:
        atexit._run_exitfuncs()  # users' loggers finish here, and IPython drops their variables, closing their files


def _set_up_torch(spec: RankSpec) -> None:
    if spec.device != "cpu":
        _torch.start_cuda()
        torch.cuda.set_device(spec.device)
    torch.set_num_threads(spec.threads)
    # Forked ranks would otherwise all draw the same numbers.
    torch.default_generator.seed()
    np.random.seed()
    _torch.preload()
    _torch.move_templates(spec.folder)
    _torch.keep_operators_at_exit()


def _look_like_a_script(shell: RankShell) -> None:
    """Libraries that sense a notebook refuse DDP (Lightning) or draw their own progress display (Transformers)."""
    for prompt in ("ps1", "ps2", "ps3"):
        vars(sys).pop(prompt, None)
    shell.config.pop("IPKernelApp", None)
