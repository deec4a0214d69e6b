"""The guard: a small process that cancels the job if the notebook is killed, even while the job is still queued."""

import os
import select
import shutil

from nbddp.launch.slurm import job

_PARENT_CHECK_S = 0.5
_SCANCEL_S = 120


def main(number: str, cluster: str, folder: str, notebook_pid: str) -> None:
    # The parent is checked too, since a process that the notebook forked holds the pipe open.
    while os.getppid() == int(notebook_pid) and not select.select([0], [], [], _PARENT_CHECK_S)[0]:
        pass
    try:
        job.cancel(job.JobId(number, cluster), _SCANCEL_S)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
