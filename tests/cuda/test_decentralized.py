import pytest
import torch

import nbddp
from gossip import PRELUDE, simulate, teams
from gpus import fails, needs_a_gpu, on_gpus

pytestmark = needs_a_gpu


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("size", "topology", "rounds"), [(2, "ring", ["01"]), (3, "ring", ["01", "12"]), (3, "complete", ["012"])]
)
def test_the_rule_holds_across_cells_a_fault_and_a_checkpoint(tmp_path, size, topology, rounds, backend):
    with on_gpus(size, backend) as cluster:
        cluster.run(PRELUDE + "torch.backends.cudnn.allow_tf32 = False")
        cluster.run(f"model = wrap(rank, topology={topology!r}); train(model, rank, 3);")
        with pytest.raises(nbddp.RankError, match="ZeroDivisionError"):
            cluster.run("train(model, rank, 5); torch.cuda.synchronize(); dist.barrier(); 1 / 0")
        cluster.run(f"""
nbddp.save("{tmp_path}/last.pt", dict(model=model))
nbddp.load("{tmp_path}/last.pt", dict(model=(model := wrap(1, topology={topology!r}))))
result = train(model, rank, 9)
assert model.module.last.weight.device == device""")
        found = torch.stack(cluster.gather("result"))
    torch.testing.assert_close(found, simulate(teams(size, *rounds), 9), atol=1e-4, rtol=0)


def test_on_nccl_uneven_batches_are_refused_and_nested_passes_are_one_step():
    with on_gpus(3, "nccl") as cluster:
        cluster.run(PRELUDE + "model = wrap(rank, topology='complete')")
        fails(cluster, "train(model, rank, 3 + (rank == 1))\nmodel.global_avg()", ranks=[0, 1, 2], match="4 on rank 1")
        fails(
            cluster, "train(model, rank, 5 if rank else 9)", nbddp.DeadlockError, None, "decentralized model have not"
        )
        cluster.run("""
from torch.utils.checkpoint import checkpoint
model = DecentralizedDataParallel(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), optim_fn_adamw)
def saliency():
    hidden = x = torch.ones(2, 4, device=device, requires_grad=True)
    for layer in model.module:
        hidden = checkpoint(layer, hidden, use_reentrant=True)
    hidden.square().sum().backward()
    return x.grad
saliency(); before = weights(model)
with model.averaged(): assert saliency().any()
assert model.steps == 1 and torch.equal(weights(model), before)
loss = model.module(torch.ones(4, device=device)).sum(); loss.backward(retain_graph=True)""")
        fails(cluster, "loss.backward()", ranks=[0, 1, 2], match="inplace")
