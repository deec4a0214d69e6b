"""What must hold on any cluster of two hosts with two ranks each. The kernel has training.DEFINITIONS on its ranks."""

import psutil

import nbddp
from support import wait_until
from training import DEFINITIONS

TRAIN = "build()\nfor _ in range(5): step()\nweights = [p.detach().flatten()[:50].tolist() for p in model.parameters()]"
JOB = """%%ddp
import pathlib, jobs
def step(model, batch):
    pathlib.Path(f"stepping{rank}").touch()
    return jobs.step(model, batch)
job, model = jobs.make("run", step=step)
"""


def total(kernel):
    return kernel.gather("nbddp.all_gather(1).sum().item()")


def reaches_the_local_weights(kernel):
    kernel.ok(f"%%ddp\n{DEFINITIONS}\n{TRAIN}")
    with nbddp.Cluster(4, device="cpu", threads=1) as local:
        local.run(DEFINITIONS + TRAIN)
        assert kernel.gather("weights") == local.gather("weights")


def recovers_from_a_raise_stop_and_a_death(kernel):
    kernel.ok(f"%%ddp\n{DEFINITIONS}\nbuild(); step()")
    sound = "%ddp step(); nbddp.check_replicas(model)"
    cell = kernel.run("%ddp step('in backward' if rank == 3 else None)")
    assert cell.error == "RankError" and "rank 3 raised ValueError" in cell.traceback
    kernel.ok(sound)

    assert kernel.run("%ddp if rank < 2: dist.barrier()").error == "DeadlockError"
    cell = kernel.start("%%ddp\nstep(); print('training')\nwhile True: step()")
    kernel.until(lambda: "training" in cell.text)
    kernel.stop()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    kernel.ok(sound)

    victim = psutil.Process(kernel.value("nbddp.current_cluster().status()[2].pid"))
    cell = kernel.start("%%ddp\nstep(); print('training')\nwhile True: step()")
    kernel.until(lambda: "training" in cell.text)
    victim.kill()
    assert "Rank 2 was killed by SIGKILL" in kernel.finish(cell).traceback
    kernel.ok(f"%%ddp --ranks 2\n{DEFINITIONS}\naccumulate = False")
    kernel.ok("%ddp_copy model optimizer scheduler")
    kernel.ok(sound)


def start_job(kernel, ranks, how="start"):
    for flag in kernel.folder.glob("stepping*"):
        flag.unlink()
    cell = kernel.start(f"{JOB}job.{how}(epochs=10**6)")
    kernel.until(lambda: cell.done or len(list(kernel.folder.glob("stepping*"))) == ranks)
    assert not cell.done, cell.traceback
    return cell


def await_status(kernel, text, timeout_s=90):
    wait_until(lambda: text in kernel.ok("%ddp_status").shown, timeout_s, text, pause_s=0.5)
