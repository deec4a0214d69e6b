"""The points of a training loop at which a rank can act, whatever the loop."""

import pytest

LISTENING = """
import gc
from torch.distributed.fsdp import fully_shard
from nbddp.rank.boundary import StepBoundary
(boundary,) = [found for found in gc.get_objects() if type(found) is StepBoundary]
boundary.before_update.append(lambda *_: seen.append("before"))
boundary.after_update.append(lambda _: seen.append("after"))
boundary.between_steps.append(lambda: seen.append("between"))
def backward():
    loss = model(torch.ones(2, 4)).sum(); seen.append("forward"); loss.backward()
"""


@pytest.fixture(scope="module")
def ranks(pair):
    pair.run(LISTENING)
    return pair


def seen(ranks, start, step):
    """In the second of two steps."""
    ranks.run(f"model = optimizer = None; gc.collect(); seen = []\n{start}\nfor _ in 'ab':\n    seen = []\n    {step}")
    return [" ".join(points) for points in ranks.gather("seen")]


@pytest.mark.parametrize("wrap", ["nbddp.parallelize", "fully_shard"])
def test_a_step_ends_at_the_first_forward_pass_after_the_update_and_the_scheduler(ranks, wrap):
    start = f"model = {wrap}(torch.nn.Linear(4, 1)); optimizer = torch.optim.SGD(model.parameters())"
    step = "backward(); backward(); optimizer.step(); seen.append('scheduler')"
    assert seen(ranks, start, step) == ["between forward forward before after scheduler"] * 2


def test_with_no_optimizer_it_ends_after_a_backward_pass_that_synchronizes(ranks):
    step = "with model.no_sync(): backward(); backward()\n    backward(); seen.append('update')"
    start = "model = nbddp.parallelize(torch.nn.Linear(4, 1))"
    assert seen(ranks, start, step) == ["between forward forward forward update"] * 2
