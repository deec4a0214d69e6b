"""Devices that go wrong. The fault sits below torch's Python interface, so every way to multiply meets it."""

import contextlib
import functools
import itertools
import os
import signal
import time

import torch

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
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


def stuck_low_bit(result):
    result.view(_WORDS[result.itemsize]).bitwise_and_(-2)


def nan_when_timed(result):
    """In one value of the throughput probe's twentieth product."""
    if result.shape in ((128, 256), (32, 32)) and next(_products) == 19:
        result.view(-1)[-1] = torch.nan


def install(by_rank):
    """In this process. ``by_rank`` has the names of the functions above."""
    global _products
    library, _products = torch.library.Library("aten", "IMPL"), itertools.count()
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def multiply(op, keys, *args, **kwargs):
        result = op.redispatch(keys & below, *args, **kwargs)
        if fault := by_rank.get(int(os.environ.get("RANK", -1))):
            globals()[fault](result)
        return result

    for name in ("mm", "addmm"):
        kernel = functools.partial(multiply, getattr(torch.ops.aten, name).default)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    _installed.callback(library._destroy)


def garble_from(culprits, partners):
    """What these ranks receive by all_gather in a pair with one of ``partners`` has one wrong value."""
    from unittest import mock

    import torch.distributed as dist

    def all_gather(parts, own, group, plain=dist.all_gather):
        plain(parts, own, group=group)
        if dist.get_rank() in culprits and set(dist.get_process_group_ranks(group)) & set(partners):
            parts[0][0] += 1

    _installed.enter_context(mock.patch.object(dist, "all_gather", all_gather))


def garble_large_sums(pair):
    from unittest import mock

    import torch.distributed as dist

    def all_reduce(tensor, *args, group, plain=dist.all_reduce):
        plain(tensor, *args, group=group)
        if tensor.numel() > 1 << 17 and dist.get_process_group_ranks(group) == pair:
            tensor[0] += 1

    _installed.enter_context(mock.patch.object(dist, "all_reduce", all_reduce))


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
