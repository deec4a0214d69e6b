"""The guard: a small process that cancels the job if the supervisor goes, even while the job is still queued."""

import os
import select
import shutil

from nbddp.launch.slurm import job

_PARENT_CHECK_S = 0.5
_SCANCEL_S = 120


def main(number: str, cluster: str, folder: str, supervisor_pid: str) -> None:
    while os.getppid() == int(supervisor_pid) and not select.select([0], [], [], _PARENT_CHECK_S)[0]:
        pass
    try:
        job.cancel(job.JobId(number, cluster), _SCANCEL_S)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
