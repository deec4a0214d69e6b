"""What to do about faults on a host that cannot be left out. A pure function."""

from collections.abc import Sequence

from nbddp.health.culprits import to_leave_out
from nbddp.health.findings import FAULTS, Findings
from nbddp.wording import ranges


def for_only_host(findings: Findings, chosen: Sequence[int] | None) -> str:
    """``chosen`` is the value of ``--gpus``, within which the ranks counted theirs."""
    gpus = {seat: int(str(own.device)[5:]) for seat, own in findings.devices.items() if own.kind == "cuda"}
    if not gpus:
        if any(device.kind == "cpu" for device in findings.devices.values()):
            return "The ranks share this host's CPU, so none can be left out. If a fault returns, use another machine."
        return "Leave out the option that asks for those GPUs, and the check tests what is there."
    faulty = [gpu for seat, gpu in gpus.items() if findings.devices[seat].verdict in FAULTS]
    failed = (link for link in findings.links.values() if link.verdict in FAULTS and len(link.ends) == 2)
    links = [[gpus[end] for end in link.ends] for link in failed if gpus.keys() >= set(link.ends)]
    bad = set(to_leave_out(faulty, links))
    if not (good := sorted(chosen[gpu] if chosen else gpu for gpu in set(gpus.values()) - bad)):
        return "Every GPU that was tested has a fault. Use another machine, or --device cpu"
    if not bad and all(device.verdict not in FAULTS for device in findings.devices.values()):
        return "No one GPU is to blame. Try fewer of them, with --gpus"
    if any(findings.devices[seat].verdict == "untested" and gpu not in bad for seat, gpu in gpus.items()):
        return f"Some GPUs were not tested. To check all but those with faults: nbddp check --gpus {ranges(good)}"
    return f"To use only the GPUs that passed: --gpus {ranges(good)} --nprocs {len(good)}"
