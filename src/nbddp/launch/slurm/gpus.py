"""Counting GPUs, as Slurm writes them. A type may begin with digits, as ``2080ti`` and ``3g.40gb`` do."""

import re


def in_resources(text: str) -> int:
    """From such as ``gpu``, ``gres/gpu:2080ti`` or ``gpu:a100:4(S:0,1),gpu:t4:2,shard:16``."""
    items = (re.sub(r"^gres[:/]", "", item.strip()) for item in re.sub(r"\([^)]*\)", "", text).split(","))
    return sum(_count(item) for item in items if re.match(r"gpu($|[:=])", item))


def in_option(text: str) -> int:
    """From the value of ``--gpus`` or ``--gpus-per-node``, such as ``4`` or ``a100:2,v100:1``."""
    return sum(_count(item) for item in text.split(",") if item)


def _count(item: str) -> int:
    last = re.split("[:=]", item)[-1]
    return int(last) if last.isdecimal() else 1
