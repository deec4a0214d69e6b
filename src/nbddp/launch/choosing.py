"""From the user's options to a launcher."""

import dataclasses
import os

from nbddp.errors import UsageError
from nbddp.launch.launcher import Launcher
from nbddp.launch.local.launcher import LocalLauncher
from nbddp.launch.options import CPU_RANKS, Options
from nbddp.launch.remote.ssh import SshLauncher
from nbddp.launch.slurm import site
from nbddp.launch.slurm.allocation import step_for
from nbddp.launch.slurm.launcher import SlurmLauncher, new_folder, script_for, site_for
from nbddp.launch.slurm.request import Request, is_for_container


def open_launcher(options: Options) -> Launcher:
    if options.slurm:
        return SlurmLauncher(slurm_request(options), options.interface)
    if options.hosts:
        return SshLauncher([name for name, _ in options.hosts], options.setup, options.python, bool(options.keep))
    return LocalLauncher()


def dry_run(options: Options) -> str:
    if not options.slurm:
        raise UsageError("--dry-run prints the script that Slurm would get. Add --slurm, or leave it out.")
    request = slurm_request(options)
    step = step_for(request)
    return script_for(request, new_folder(), step, site_for(request, step))


def same_hosts(one: Options, other: Options) -> bool:
    """Whether the launcher of ``one`` serves ``other`` as well."""
    if one.slurm and other.slurm:
        # Fewer ranks fit in the CPUs that more were given.
        fits = other.cpus_per_task is not None or _ranks(other) <= _ranks(one)
        return fits and request_as_given(one) == request_as_given(other)
    names = [[name for name, _ in options.hosts or ()] for options in (one, other)]
    return (one.slurm, names[0], one.setup, one.python) == (other.slurm, names[1], other.setup, other.python)


def slurm_request(options: Options) -> Request:
    """With at least a CPU for each rank. Slurm's own default may be one for all a node's ranks."""
    request = request_as_given(options)
    if request.names_cpus():
        return request
    ranks, gpus = _ranks(options), request.gpus_on_a_node()
    # --cpus-per-task turns off the site's CPUs for each GPU, and with them the memory that comes with each CPU.
    partitions = request.value("partition") or os.environ.get("SBATCH_PARTITION", "")
    own = os.environ.get("SBATCH_CPUS_PER_GPU", "")
    each = [] if not gpus else [int(own)] if own.isdecimal() else site.cpus_per_gpu(request.first_cluster, partitions)
    if each and min(each) * gpus >= ranks:
        return request
    cpus = max(ranks, gpus * min(filter(None, each), default=0))
    return dataclasses.replace(request, options=(*request.options, f"--cpus-per-task={cpus}"))


def request_as_given(options: Options) -> Request:
    flags, python = options.sbatch_flags(), options.python and os.path.expanduser(options.python)
    own = tuple(flag for flag in flags if not is_for_container(flag))
    return Request(own, options.setup, python, tuple(filter(is_for_container, flags)))


def _ranks(options: Options) -> int:
    """How many a node must have CPUs for."""
    return options.nprocs or max(request_as_given(options).gpus_on_a_node(), CPU_RANKS)
