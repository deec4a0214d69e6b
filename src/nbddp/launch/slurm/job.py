"""One job: submitting it, asking after it, and putting its state into words."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from nbddp.errors import LaunchError
from nbddp.launch.slurm import commands
from nbddp.launch.slurm.request import env_for_sbatch

_FIELDS = "State:|,StartTime:|,TimeLeft:|,TimeLimit:|,PreemptTime:|,NodeList:|,Reason:"
_QUERY_S = 8.0
_LIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "RESV_DEL_HOLD")
_HOPELESS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|DependencyNeverSatisfied|(QOS|Assoc)(Max\w*Per(Job|Node)|Min)\w*"
)
_REASONS = {
    "Resources": "it is next, and waits for nodes to become free",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "it may not begin yet",
    "Dependency": "it waits for another job",
    "JobHeldUser": "it is held; scontrol release lets it go",
    "PartitionNodeLimit": "the partition does not offer that many nodes. Try fewer --nodes",
    "PartitionTimeLimit": "the partition allows less time than that. Try a shorter --time",
    "PartitionConfig": "it asks for more nodes, time, CPUs, GPUs or memory than the partition allows. sinfo shows that",
}


@dataclass(frozen=True)
class State:
    id: str
    name: str = "FORGOTTEN"
    """As Slurm has it. Slurm forgets a job some minutes after its end."""
    start: str = ""
    ends_at: float | None = None
    """On ``time.time``'s clock."""
    limit_s: int | None = None
    preempted: bool = False
    nodes: str = ""
    reason: str = ""

    @property
    def is_over(self) -> bool:
        return self.name not in _LIVE

    @property
    def is_hopeless(self) -> bool:
        return self.name == "PENDING" and bool(_HOPELESS.fullmatch(self.reason))

    @property
    def why(self) -> str:
        return self.reason + (f" ({_REASONS[self.reason]})" if self.reason in _REASONS else "")

    def in_queue(self) -> str:
        reason = f", reason: {self.why}" if self.reason not in ("", "None") else ""
        start = self.start.replace("T", " ") if self.start[:1].isdigit() else "not known yet"
        return f"Slurm job {self.id} is {self.name}{reason}. Estimated start: {start}"

    def refusal(self) -> str:
        return f"This request can never run, so it was cancelled. Slurm's reason: {self.why}"

    def ending(self) -> str:
        """What ends it, without a full stop. Until the last process is gone, Slurm's state is only COMPLETING."""
        job = f"Slurm job {self.id}"
        if self.name in ("TIMEOUT", "DEADLINE") or self.reason == "TimeLimit":
            return f"{job} reached its time limit"
        if self.name == "PREEMPTED" or self.preempted:
            return f"{job} was preempted by a job of higher priority"
        if self.name in ("NODE_FAIL", "BOOT_FAIL") or self.reason == "NodeDown":
            return f"{job} lost a node, which Slurm reports as down"
        if self.name == "OUT_OF_MEMORY" or self.reason == "OutOfMemory":
            return f"{job} ran out of memory, of which --mem asks for more"
        if self.name == "CANCELLED" or (self.name == "COMPLETING" and self.reason in ("", "None")):
            return f"{job} was cancelled from outside, as by scancel"
        if self.name == "FORGOTTEN":
            return f"{job} has ended"
        return f"{job} is {self.name}" + (f" ({self.reason})" if self.reason not in ("", "None") else "")


def submit(script: str, options: Sequence[str]) -> str:
    """Returns the job's id. The script's options are given again, as ``SBATCH_*`` variables would override them."""
    printed = commands.run("sbatch", "--parsable", *options, stdin=script, env=env_for_sbatch())
    if not (match := re.search(r"^([0-9]+)(;.*)?$", printed, re.MULTILINE)):
        raise LaunchError(f"sbatch printed no job id. See squeue --me for a job to cancel. It said:\n{printed}")
    return match[1]


def query(job: str) -> State | None:
    """``None`` if Slurm does not answer."""
    try:
        printed = commands.run("squeue", "--noheader", "--states=all", "-j", job, "-O", _FIELDS, timeout_s=_QUERY_S)
    except LaunchError as error:
        return State(job) if "Invalid job id" in str(error) else None
    if not printed.strip():
        return State(job)
    name, start, left, limit, preempted, nodes, reason = map(str.strip, printed.splitlines()[0].split("|", 6))
    ends_at = None if (left_s := _seconds(left)) is None else time.time() + left_s
    return State(job, name, start, ends_at, _seconds(limit), preempted[:1].isdigit(), nodes, reason)


def first_verdict(job: str) -> State | None:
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
