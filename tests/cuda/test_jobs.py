import pytest

import nbddp
from gpus import needs_a_gpu

pytestmark = needs_a_gpu


def test_a_fine_tuning_with_uneven_streams_resumes_exactly_and_a_nan_stops_it(cluster, tmp_path):
    cluster.push({"folder": tmp_path})
    cluster.run("""
import fine_tuning, jobs
def make(name, *arguments):
    return fine_tuning.make(folder / name, "streams", *arguments, accumulate=2)
job, trained = make("unbroken"); job.start(2); unbroken = trained()
job, trained = make("again"); job.start(1)
job, trained = make("again", 1); job.resume(epochs=2); resumed = trained()
nbddp.check_replicas(job.model)
""")
    assert cluster.gather("resumed") == cluster.gather("unbroken") and not cluster.warnings
    with pytest.raises(nbddp.RankError, match="the loss on rank 1 is not finite"):
        cluster.run("job, model = jobs.make(folder, step=lambda *both: jobs.step(*both) / (1 - rank)); job.start(1)")
    cluster.run("assert all(value.isfinite().all() for value in model.state_dict().values())")


def test_gathering_carries_gradients(cluster):
    cluster.run("""
own = torch.ones(2, device=device, requires_grad=True)
(nbddp.all_gather(own, grad=True) * torch.tensor([[1.0], [10]], device=device) * (rank + 1)).sum().backward()
got = own.grad.tolist()
""")
    assert cluster.gather("got") == [[3, 3], [30, 30]]
