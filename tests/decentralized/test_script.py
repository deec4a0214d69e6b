import torch

from gossip import PRELUDE, assert_close, simulate, teams
from support import torchrun

SCRIPT = """
import torch.distributed as dist
rank, world_size = initialize_dist()
model = wrap(rank, topology="alternating-exp-ring")
assert model.topology.matrices.tolist() == teams(2, "01", "01")  # by LOCAL_WORLD_SIZE, both are on one node
train(model, rank, 4)
time.sleep(0.5 * rank)  # rank 0 leaves while its last exchange is pending
torch.save(train(model, rank, 5), f"{rank}.pt")
dist.destroy_process_group()
"""


def test_under_torchrun_a_rank_may_finish_before_its_neighbour(tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + SCRIPT)
    torchrun("train.py", 2, tmp_path)
    assert_close((torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), simulate(teams(2, "01"), 5))
