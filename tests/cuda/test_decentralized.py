import pytest
import torch

import nbddp
from gossip import PRELUDE, simulate, teams
from gpus import needs_a_gpu, on_gpus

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
