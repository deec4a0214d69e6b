"""From the user's options to a launcher."""

import dataclasses
import math
import os
import re

from nbddp.cluster.options import Options
from nbddp.cluster.placement import CPU_RANKS
from nbddp.errors import UsageError
from nbddp.launch.launcher import Launcher, LocalLauncher
from nbddp.launch.slurm import gpus, site
from nbddp.launch.slurm.allocation import step_for
from nbddp.launch.slurm.launcher import SlurmLauncher, new_folder, script_for, site_for
from nbddp.launch.slurm.request import Request, is_for_container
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
    step = step_for(request)
    return script_for(request, new_folder(), step, site_for(request, step))


def same_hosts(one: Options, other: Options) -> bool:
    """Whether the launcher of ``one`` serves ``other`` as well."""
    if one.slurm and other.slurm:
        # Fewer ranks fit in the CPUs that more were given.
        fits = other.cpus_per_task is not None or _ranks(other, _as_given(other)) <= _ranks(one, _as_given(one))
        return fits and slurm_request(one) == slurm_request(other.changed(nprocs=one.nprocs))
    names = [[name for name, _ in options.hosts or ()] for options in (one, other)]
    return (one.slurm, names[0], one.setup, one.python) == (other.slurm, names[1], other.setup, other.python)


def slurm_request(options: Options) -> Request:
    """With at least a CPU for each rank. Slurm's own default may be one for all a node's ranks."""
    request = _as_given(options)
    if any(re.match(r"--(cpus-per-|mincpus|exclusive(=topo)?$)", option) for option in request.options):
        return request
    # --cpus-per-task would turn off the site's CPUs for each GPU, and with them the memory that comes with each CPU.
    flag = "--mincpus" if request.asks_for_gpus() else "--cpus-per-task"
    return dataclasses.replace(request, options=(*request.options, f"{flag}={_ranks(options, request)}"))


def _as_given(options: Options) -> Request:
    flags, python = options.sbatch_flags(), options.python and os.path.expanduser(options.python)
    own = tuple(flag for flag in flags if not is_for_container(flag))
    return Request(own, options.setup, python, tuple(filter(is_for_container, flags)))


def _ranks(options: Options, request: Request) -> int:
    """On a node."""
    if known := options.nprocs or options.gpus_asked():
        return known
    share = math.ceil(gpus.in_option(request.value("gpus") or "") / (options.nodes or 1))
    if share > CPU_RANKS and not options.nodes:  # Slurm takes as many nodes as that needs
        share = min(share, site.most_gpus_on_a_node(request.clusters, options.partition) or share)
    return max(share, CPU_RANKS)
