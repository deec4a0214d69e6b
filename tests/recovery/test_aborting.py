"""torch's watchdog prints a stack only if it looks at the moment of an abort, so the muting is tested by itself."""

from types import SimpleNamespace

import pytest

from nbddp import _torch
from nbddp.rank.nccl.aborting import Aborter
from support import wait_until

WARNINGS, FATAL_ONLY = 1, 3


def level():
    found = _torch.swap_cpp_log_level(WARNINGS)
    _torch.swap_cpp_log_level(found)
    return found


@pytest.mark.parametrize(("setting", "expected"), [("", FATAL_ONLY), ("WARNING", WARNINGS)])
def test_torchs_log_is_muted_for_aborts_unless_the_user_set_its_level(monkeypatch, setting, expected):
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", setting) if setting else monkeypatch.delenv("TORCH_CPP_LOG_LEVEL", False)
    aborter, during = Aborter(), []
    for _ in range(2):
        aborter.start(SimpleNamespace(abort=lambda: during.append(level()))).join()
    assert during == [expected] * 2
    wait_until(lambda: aborter._unmuting is None)
    assert level() == WARNINGS
