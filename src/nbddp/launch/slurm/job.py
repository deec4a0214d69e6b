"""One job: submitting it, asking after it, and putting its state into words."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from nbddp.errors import LaunchError
from nbddp.launch.slurm import commands
from nbddp.launch.slurm.request import env_for_sbatch

_FIELDS = "JobID:|,State:|,StartTime:|,TimeLeft:|,TimeLimit:|,PreemptTime:|,NodeList:|,Partition:|,Reason:"
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "RESV_DEL_HOLD")
# Not InvalidAccount or InvalidQOS: Slurm 23.11 with no accounting shows these for good jobs, until they start.
_HOPELESS_IN_PARTITION = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|(Account|QOS)NotAllowed"
    r"|(QOS|Assoc)(Max\w*Per(Job|Node)|Min)\w*"
)
_REASONS = {
    "Resources": "it is next, and waits for nodes to become free",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "it may not begin yet",
    "Dependency": "it waits for another job",
    "InvalidAccount": "some releases of Slurm say that until the job starts. If it stays, check --account",
    "JobHeldUser": "it is held; scontrol release lets it go",
    "PartitionNodeLimit": "the partition does not offer that many nodes. Try fewer --nodes",
    "PartitionTimeLimit": "the partition allows less time than that. Try a shorter --time",
    "PartitionConfig": "it asks for more nodes, time, CPUs, GPUs or memory than the partition allows. sinfo shows that",
}


@dataclass(frozen=True)
class JobId:
    """Each of a site's clusters numbers its own jobs."""

    number: str
    cluster: str = ""
    """Empty for the one that Slurm's commands ask by default."""

    def __str__(self) -> str:
        return f"{self.number} of cluster {self.cluster}" if self.cluster else self.number

    def how_to_cancel(self) -> str:
        return f"scancel --clusters {self.cluster} {self.number}" if self.cluster else f"scancel {self.number}"


@dataclass(frozen=True)
class State:
    """A job, as squeue last showed it."""

    id: JobId
    name: str = "FORGOTTEN"
    """As Slurm has it. Slurm forgets a job some minutes after its end."""
    start: str = ""
    ends_at: float | None = None
    """On ``time.time``'s clock."""
    limit_s: int | None = None
    preempted: bool = False
    nodes: str = ""
    reason: str = ""
    partitions: tuple[str, ...] = ()

    @property
    def is_over(self) -> bool:
        return self.name not in _LIVE

    @property
    def is_cancelled(self) -> bool:
        """One that ends by itself, and fails, has a reason."""
        return self.name == "CANCELLED" or (self.name == "COMPLETING" and self.reason in ("", "None"))

    @property
    def is_out_of_time(self) -> bool:
        return self.name in ("TIMEOUT", "DEADLINE") or self.reason == "TimeLimit"

    @property
    def is_preempted(self) -> bool:
        return self.name == "PREEMPTED" or self.preempted

    @property
    def is_ended_by_slurm(self) -> bool:
        return self.is_cancelled or self.is_out_of_time or (self.is_over and self.is_preempted)

    @property
    def is_hopeless(self) -> bool:
        """With several partitions, the reason is any one's, and another may yet run the job."""
        is_final = len(self.partitions) == 1 and bool(_HOPELESS_IN_PARTITION.fullmatch(self.reason))
        return self.name == "PENDING" and (is_final or self.reason == "DependencyNeverSatisfied")

    @property
    def is_in_prolog(self) -> bool:
        return self.name == "RUNNING" and self.reason == "Prolog"

    @property
    def why(self) -> str:
        return self.reason + (f" ({_REASONS[self.reason]})" if self.reason in _REASONS else "")

    def in_queue(self) -> str:
        reason = f", reason: {self.why}" if self.reason not in ("", "None") else ""
        if len(self.partitions) > 1 and _HOPELESS_IN_PARTITION.fullmatch(self.reason):
            reason += f", in one of the partitions {', '.join(self.partitions)}"
        start = self.start.replace("T", " ") if self.start[:1].isdigit() else "not known yet"
        return f"Slurm job {self.id} is {self.name}{reason}. Estimated start: {start}"

    def refusal(self) -> str:
        return f"This request can never run, so it was cancelled. Slurm's reason: {self.why}"

    def ending(self) -> str:
        """What ends it, without a full stop. Until the last process is gone, Slurm's state is only COMPLETING."""
        job = f"Slurm job {self.id}"
        if self.is_out_of_time:
            return f"{job} reached its time limit"
        if self.is_preempted:
            return f"{job} was preempted by a job of higher priority"
        if self.name in ("NODE_FAIL", "BOOT_FAIL") or self.reason == "NodeDown":
            return f"{job} lost a node, which Slurm reports as down"
        if self.name == "OUT_OF_MEMORY" or self.reason == "OutOfMemory":
            return f"{job} ran out of memory, of which --mem asks for more"
        if self.is_cancelled:
            return f"{job} was cancelled from outside, as by scancel"
        if self.name == "FORGOTTEN":
            return f"{job} has ended"
        return f"{job} is {self.name}" + (f" ({self.reason})" if self.reason not in ("", "None") else "")


def submit(script: str, options: Sequence[str]) -> JobId:
    """The script's options are given again, as ``SBATCH_*`` variables would override them."""
    printed = commands.run("sbatch", "--parsable", *options, stdin=script, env=env_for_sbatch())
    if not (match := re.search(r"^([0-9]+)(?:;(\S*))?\s*$", printed, re.MULTILINE)):
        raise LaunchError(f"sbatch printed no job id. See squeue --me for a job to cancel. It said:\n{printed}")
    return JobId(match[1], match[2] or "")


def cancel(job: JobId, timeout_s: float = commands.DEADLINE_S) -> None:
    commands.run("scancel", job.number, cluster=job.cluster, timeout_s=timeout_s)


def query(job: JobId) -> State | None:
    """``None`` if Slurm does not answer."""
    words = ("squeue", "--noheader", "--states=all", "-j", job.number, "-O", _FIELDS)
    try:
        printed = commands.run(*words, cluster=job.cluster, timeout_s=commands.QUERY_S)
    except LaunchError as error:
        return State(job) if "Invalid job id" in str(error) else None
    # An array's last task has the array's id, and for that Slurm lists all the tasks.
    rows = ([field.strip() for field in line.split("|", 8)] for line in printed.splitlines())
    if not (row := next((row for row in rows if row[0] == job.number), None)):
        return State(job)
    _, name, start, left, limit, preempted, nodes, partitions, reason = row
    ends_at = None if (left_s := _seconds(left)) is None else time.time() + left_s
    was_preempted = preempted[:1].isdigit()
    return State(job, name, start, ends_at, _seconds(limit), was_preempted, nodes, reason, tuple(partitions.split(",")))


def first_verdict(job: JobId) -> State | None:
    """The state once the scheduler has looked at the job, if it does within a few seconds."""
    for pause_s in (0.5, 1, 2):
        time.sleep(pause_s)
        if not (state := query(job)) or state.name != "PENDING" or state.reason != "None":
            break
    return state


def _seconds(span: str) -> int | None:
    if span == "INVALID":  # past its limit
        return 0
    match = re.fullmatch(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)", span)
    return match and sum(int(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
