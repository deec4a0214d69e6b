"""Devices that go wrong. The fault sits below torch's Python interface, so every way to multiply meets it."""

import contextlib
import os
import signal
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_installed = contextlib.ExitStack()


def slightly_off(result):
    """One value, by one part in a million, and only in float32."""
    if result.dtype == torch.float32:
        result.view(-1)[result.abs().argmax()] *= 1 + 1e-6


def raises(_):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def hangs(_):
    time.sleep(3600)


def freezes(_):
    os.kill(os.getpid(), signal.SIGSTOP)


def crashes(_):
    os.kill(os.getpid(), signal.SIGKILL)


def slow(_):
    time.sleep(0.01)


class _Faulty(TorchDispatchMode):
    def __init__(self, by_rank):
        super().__init__()
        self._by_rank = by_rank

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in PRODUCTS and (fault := self._by_rank.get(int(os.environ.get("RANK", -1)))):
            globals()[fault](result)
        return result


def install(by_rank):
    """In this process. ``by_rank`` has the names of the functions above."""
    _installed.enter_context(_Faulty(by_rank))


def garble_from(culprits, partners):
    """What these ranks receive by all_gather in a pair with one of ``partners`` has one wrong value."""
    from unittest import mock

    import torch.distributed as dist

    def all_gather(parts, own, group, plain=dist.all_gather):
        plain(parts, own, group=group)
        if dist.get_rank() in culprits and set(dist.get_process_group_ranks(group)) & set(partners):
            parts[0][0] += 1

    _installed.enter_context(mock.patch.object(dist, "all_gather", all_gather))


def remove():
    _installed.close()


def environment(folder, by_rank):
    """For a command, whose ranks then have these faults from their start."""
    (folder / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'nbddp.launch.local.keeper' in str(sys.orig_argv):\n"
        f"    os.register_at_fork(after_in_child=lambda: __import__('faults').install({by_rank!r}))\n"
    )
    paths = [str(folder), os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "CUDA_VISIBLE_DEVICES": ""}
