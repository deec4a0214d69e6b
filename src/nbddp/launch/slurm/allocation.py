"""The allocation that the notebook itself is in, as under salloc or Open OnDemand, and our step within it."""

import os
import re
from dataclasses import dataclass

from nbddp.errors import LaunchError
from nbddp.launch import hostlist
from nbddp.launch.slurm import commands, site
from nbddp.launch.slurm.job import JobId
from nbddp.launch.slurm.request import Request, name_of
from nbddp.wording import count, parse_ranges

_FOR_A_STEP = ("nodelist", "exclude")
_LEAVING = "first run: %env SLURM_JOB_ID="
_HEEDED = ("nodes", "gpus-per-node", "cpus-per-task", *_FOR_A_STEP)


@dataclass(frozen=True)
class Step:
    """Our share of an allocation that exists already."""

    job: JobId
    nodes: list[str]
    """All the job's."""
    options: list[str]
    """For srun."""
    remark: str
    """Where it falls short of the request."""


def enclosing_job() -> JobId | None:
    if not (number := os.environ.get("SLURM_JOB_ID", os.environ.get("SLURM_JOBID"))):
        return None
    # After salloc --clusters, only srun knows by itself where the job is.
    cluster = os.environ.get("SLURM_WORKING_CLUSTER", "").partition(":")[0]
    return JobId(number, cluster if cluster and site.describe().cluster not in ("", cluster) else "")


def nodes(job: JobId) -> list[str]:
    """A login that pam_slurm_adopt has put into the job, as VS Code's over SSH, has the job's id and nothing else."""
    if not (listed := os.environ.get("SLURM_JOB_NODELIST")):
        found = re.search(r"\bNodeList=(\S+)", _described(job))
        listed = found[1] if found else ""
    return hostlist.expand(listed)


def _described(job: JobId) -> str:
    """Slurm's record of the job. For an array's last task, it prints the other tasks' too."""
    ended = LaunchError(f"SLURM_JOB_ID names Slurm job {job}, which is not running. To submit a job, {_LEAVING}")
    try:
        printed = commands.run("scontrol", "--details", "show", "job", job.number, cluster=job.cluster)
    except LaunchError as error:
        raise (ended if "Invalid job id" in str(error) else error) from None
    own = next((r for r in re.split(r"(?m)^(?=JobId=)", printed) if r.startswith(f"JobId={job.number} ")), printed)
    if re.search(r"\bJobState=(?!RUNNING|CONFIGURING|SUSPENDED)", own):
        raise ended
    return own


def step_for(request: Request) -> Step | None:
    """``None`` outside an allocation."""
    if not (job := enclosing_job()):
        return None
    described, held = _described(job), nodes(job)
    left = set(held) - set(hostlist.expand(request.value("exclude") or ""))
    if not left:
        raise _lacking(f"--exclude {request.value('exclude')}", "no other node")
    wanted = int(request.value("nodes") or len(hostlist.expand(request.value("nodelist") or "")) or len(left))
    if wanted > len(held):
        raise _lacking(f"--nodes {wanted}", count(len(held), "node"))
    if (asked := request.value("gpus-per-node")) not in (None, "0") and not re.search(r"(?i)res\w*=\S*gpu", described):
        raise _lacking(f"--gpus-per-node {asked}", "no GPU")
    options = [f"--nodes={wanted}", f"--ntasks={wanted}"]
    options += [f"--{name}={value}" for name in _FOR_A_STEP if (value := request.value(name))]
    remarks = []
    if unheeded := [f"--{name}" for name in map(name_of, request.options) if name not in _HEEDED]:
        remarks.append(f"The notebook runs inside this job, so {', '.join(unheeded)} changed nothing.")
    if gpus := _gpus_to_ask_for(described):
        options.append(f"--gpus-per-node={min(gpus)}")
        if len(gpus) > 1:
            remarks.append(f"Some of its nodes have more GPUs than the {min(gpus)} that each uses.")
    return Step(job, held, options, " ".join(remarks))


def _gpus_to_ask_for(described: str) -> set[int]:
    """The nodes' counts, if a step would not get them all by itself, as after --gpus-per-task."""
    if not re.search(r"\bTresPer(Task|Job|Socket)=\S*gpu", described):
        return set()
    lines = re.findall(r"^\s+Nodes=.* GRES=(.*)$", described, re.MULTILINE)
    indices = (re.findall(r"gpu[^(,]*\(IDX:([0-9,-]+)", line) for line in lines)
    return {len(parse_ranges(",".join(own), "GPUs")) for own in indices if own}


def _lacking(option: str, has: str) -> LaunchError:
    return LaunchError(
        f"{option}: the notebook runs inside Slurm job {enclosing_job()}, which has {has}. "
        f"Leave that out, or to submit a job of its own, {_LEAVING}"
    )
