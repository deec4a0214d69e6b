"""The user's own error is always shown, and a handler of Stop can use collectives."""

import pytest

from support import wait_until
from training import DEFINITIONS

BAD = "def bad(error):\n    clue = 6 * 7\n    raise error\n"


@pytest.fixture(scope="module")
def kernel(notebook):
    notebook.ok(f"%%ddp\n{DEFINITIONS}{BAD}")
    return notebook


@pytest.mark.parametrize(
    "code",
    [
        "try:\n    rank and bad(KeyError('mine'))\n    dist.all_reduce(torch.ones(1))\nfinally:\n    dist.barrier()",
        "try:\n    rank and bad(KeyError('mine'))\n    step()\nexcept KeyError:\n    nbddp.save('last', {'m': model})\n    raise",
        "rank and bad(RuntimeError('mine: Connection reset by peer'))\ndist.barrier()",
        "rank and bad(dist.DistNetworkError('mine'))\nstep()",
    ],
)
def test_the_users_own_error_is_shown_and_debugged(kernel, code):
    kernel.ok("%ddp build(); train(2)")
    cell = kernel.run(f"%%ddp\n{code}")
    assert cell.error == "RankError" and "rank 1 raised" in cell.traceback and "mine" in cell.traceback
    cell = kernel.start("%ddp_debug")
    kernel.answer("p clue")
    kernel.answer("q")
    assert "[1] 42" in kernel.finish(cell).lines
    kernel.ok("%ddp train(4); nbddp.check_replicas(model)")


@pytest.mark.parametrize("kind", ["ddp", "no_sync", "fsdp2"])
@pytest.mark.parametrize("place", ["before forward", "in backward"])
def test_a_handler_of_stop_saves_a_whole_step_however_uneven_the_ranks(kernel, kind, place):
    flag = kernel.folder / "slow"
    flag.unlink(missing_ok=True)
    kernel.ok(f"%ddp build({kind!r}); train(6); expected = weights(); build({kind!r})")
    everything = "{'model': model, 'optimizer': optimizer, 'scheduler': scheduler}"
    cell = kernel.start(
        f"""%%ddp
try:
    train(99, {{(0, 3): {place!r}}}, lambda: (pathlib.Path("slow").touch(), time.sleep(1000)))
except KeyboardInterrupt:
    nbddp.save("{kind}-{place}", {everything})
"""
    )
    wait_until(flag.exists)
    kernel.stop()
    assert "Also" not in kernel.finish(cell).traceback
    kernel.ok(f"%ddp build({kind!r}); nbddp.load('{kind}-{place}', {everything})")
    assert kernel.gather("scheduler.last_epoch") == [3, 3]
    assert kernel.gather("train(6) or torch.equal(weights(), expected)") == [True, True]
