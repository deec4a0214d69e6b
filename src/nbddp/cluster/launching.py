"""From the user's options to a launcher."""

import os
import sys

from nbddp.cluster.options import Options
from nbddp.cluster.placement import CPU_RANKS
from nbddp.errors import UsageError
from nbddp.launch.launcher import Launcher, LocalLauncher
from nbddp.launch.slurm.allocation import step_for
from nbddp.launch.slurm.launcher import SlurmLauncher, new_folder, script_for
from nbddp.launch.slurm.request import Request
from nbddp.launch.ssh import SshLauncher


def open_launcher(options: Options) -> Launcher:
    if options.slurm:
        return SlurmLauncher(slurm_request(options), options.interface)
    if options.hosts:
        return SshLauncher([name for name, _ in options.hosts], options.setup, options.python)
    return LocalLauncher()


def dry_run(options: Options) -> str:
    if not options.slurm:
        raise UsageError("--dry-run prints the script that Slurm would get. Add --slurm, or leave it out.")
    request = slurm_request(options)
    return script_for(request, new_folder(), step_for(request))


def same_hosts(one: Options, other: Options) -> bool:
    """Whether the launcher of ``one`` serves ``other`` as well."""
    if one.slurm and other.slurm:
        # Fewer ranks fit in the CPUs that more were given.
        fits = other.cpus_per_task is not None or _ranks(other) <= _ranks(one)
        return fits and slurm_request(one) == slurm_request(other.changed(nprocs=one.nprocs))
    names = [[name for name, _ in options.hosts or ()] for options in (one, other)]
    return (one.slurm, names[0], one.setup, one.python) == (other.slurm, names[1], other.setup, other.python)


def slurm_request(options: Options) -> Request:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.for_sbatch().items()]
    flags += options.sbatch
    if not any(flag.startswith(("--cpus-per-", "--exclusive")) for flag in flags):
        flags.append(f"--cpus-per-task={_ranks(options)}")  # Slurm's own default is one CPU for all a node's ranks
    return Request(tuple(flags), options.setup, os.path.expanduser(options.python or sys.executable))


def _ranks(options: Options) -> int:
    return options.nprocs or options.gpus_asked() or CPU_RANKS
