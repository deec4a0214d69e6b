"""Looking at the training thread's stack, for the user's line and for what the step boundary cannot tell apart."""

import functools
import inspect
import re
from types import CodeType, FrameType

from nbddp import _python, _torch
from nbddp.protocol.timing import BACKWARD, BLOCKED, DATA, FORWARD, OPTIMIZER, OTHER, SAVING, StackSample
from nbddp.rank import frames

_IN_LIBRARY = {
    SAVING: re.compile(r"torch/serialization\.py|/checkpoint/|safetensors/|\.save(_\w+)?$|\.state_dict$"),
    DATA: re.compile(r"torch/utils/data/|/datasets/|webdataset/|torchdata/|/data_loader\.py|nbddp/train/data\.py"),
    OPTIMIZER: re.compile(r"torch/optim/(?!swa)|clip_grad\.py|grad_scaler\.py"),
}
_LOADING = re.compile(r"(^|_)(load|loader|data|dataset|batch|batches|collate)(_|$)|^__next__$")
_TRAINING = re.compile(r"train|step|loss|forward|fit|run|epoch|eval|valid|prob")
_REPORTING = re.compile(r"(^|_)(log|plot|show|print|report|write|save|metrics?|accuracy)(_|$)")
_REPORTING_LINE = re.compile(r"\b(sleep|print)\(|\b(logger|logging|wandb|writer|mlflow|plt)\.")
_REPORTING_LIBRARY = re.compile(r"/(wandb|mlflow|tensorboardX?|matplotlib|sklearn|torchmetrics|tqdm|logging|requests)/")
_AWAITS_GPU = re.compile(r"\.(item|cpu|tolist|numpy|to|cuda|synchronize)\(|\bfloat\(")


def sample(use: int, has_wrapper: bool, is_on_gpu: bool) -> StackSample | None:
    """For another thread. ``use`` is what the timer has."""
    if use == BLOCKED:
        return None
    if use == BACKWARD:
        return StackSample(use, use, frames.working_site())
    frame = _python.main_frame()
    site = frames.users_site(frame)
    if is_on_gpu and _AWAITS_GPU.search(site):  # the host waits there for work that it queued elsewhere
        return None
    if use == DATA or (is_on_gpu and use != OTHER):  # where a GPU is busy, the host's time says nothing of its time
        return StackSample(use, use, site)
    looks_like = _looks_like(frame, OTHER if _REPORTING_LINE.search(site) else use)
    # With a closure, all of a step's code is inside the optimizer's.
    return StackSample(use, use if looks_like == OPTIMIZER and use == FORWARD and has_wrapper else looks_like, site)


def _looks_like(innermost: FrameType | None, use: int) -> int:
    """A call of a module settles it. Otherwise the outermost function that tells, since saving calls much else."""
    for frame in frames.outwards(innermost):
        told = _use_of(frame.f_code)
        if told == FORWARD:
            return told
        use = use if told is None or (told, use) == (OTHER, SAVING) else told
    return use


@functools.lru_cache(maxsize=4096)
def _use_of(code: CodeType) -> int | None:
    if _torch.is_module_call(code):
        return FORWARD
    if not frames.is_users(code.co_filename):
        told = (use for use, words in _IN_LIBRARY.items() if words.search(_path(code)))
        return next(told, OTHER if _REPORTING_LIBRARY.search(code.co_filename) else None)
    if _TRAINING.search(code.co_name):
        return None
    if _REPORTING.search(code.co_name):
        return OTHER
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"
    return DATA if is_generator or _LOADING.search(code.co_name) else None


def _path(code: CodeType) -> str:
    return f"{code.co_filename}.{code.co_name}"
