"""``nbddp.check``."""

import dataclasses
import difflib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from nbddp.client.cluster import Cluster
from nbddp.client.inspection import Inspection
from nbddp.client.run import FollowedRun
from nbddp.client.textview import TextView
from nbddp.errors import NbddpError, Stopped, UsageError
from nbddp.health import advice, blame
from nbddp.health.bench import Bench
from nbddp.health.exam import Exam, Paces
from nbddp.health.findings import Findings
from nbddp.health.fleet import fleet_of, gpus_asked
from nbddp.health.planner import Planner
from nbddp.health.report import Report
from nbddp.health.settings import Settings, prepare_folder
from nbddp.health.survey import Survey
from nbddp.launch import machine
from nbddp.launch.options import Options
from nbddp.protocol.client import RunHeader, RunOutcome
from nbddp.results.run_metrics import RunMetrics

_MEMORY_SHARE = 0.5  # of what is free beside the user's own tensors
_GPU_TESTERS_NAMES = {"gpu_per_node": "gpus_per_node", "job_comment": "comment", "job_account": "account"}
_PLACES = ("local", "ssh", "slurm")


def check(
    cluster: Cluster | str | None = None,
    *,
    test_kind: str = "ddp",
    duration: float | str = 0,
    job_timeout: float | str = 150,
    parallel_tests: int = 1,
    output_folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Test every device and link, and name those that are wrong, broken, silent or slow.

    Given a running ``Cluster``, it tests those ranks, and leaves their variables and random state alone. Otherwise it
    starts ranks of its own, and ``options`` are those of ``Cluster``::

        nbddp.check()                                             # this machine
        nbddp.check(hosts="a,b")                                  # over SSH
        nbddp.check(partition="gpu", nodes=2, parallel_tests=50)  # on Slurm, in pairs
    """
    settings = Settings.checked(test_kind, duration, job_timeout, parallel_tests)
    if isinstance(cluster, Cluster):
        if given := list(options) if parallel_tests == 1 else [*options, "parallel_tests"]:
            raise UsageError(f"{given[0]} is for a check that starts its own ranks. Leave it out, or the cluster.")
        exam = Exam(settings, Paces(), _MEMORY_SHARE, gpus_asked(cluster.options))
        return _report(lambda: _inspect(cluster, exam), exam.findings, cluster.options, output_folder)
    machine.refuse_windows()
    survey = Survey(fleet := fleet_of(_for_cluster(cluster, options), settings), settings)
    return _report(lambda: _conduct_here(survey), survey.findings, fleet.options, output_folder)


class CheckStopped(Stopped):
    """Stop came before the end. ``report`` has what had been found by then."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"The check was stopped. What it had found by then:\n\n{report}")
        self.report = report


CheckStopped.__name__ = Stopped.__name__


def _report(
    conduct: Callable[[], None], findings: Findings, options: Options, output_folder: str | os.PathLike[str] | None
) -> Report:
    folder, is_stopped = None if output_folder is None else prepare_folder(output_folder), False
    try:
        conduct()
    except Stopped:
        is_stopped = True
        findings.cut_short("the check was stopped first", keeps_passes=True)
        findings.note("The check was stopped before its end.")
    is_only_host = not options.slurm and len(options.hosts or ()) <= 1
    if is_only_host and findings.faults():
        findings.note(advice.for_only_host(findings, options.gpus))
    report = Report.of(findings, is_only_host)
    try:
        if folder:
            report.save_in(folder)
    except OSError as error:
        report.notes.append(f"The report could not be saved in {folder}: {error.strerror}.")
    if is_stopped:
        raise CheckStopped(report)
    return report


def _inspect(cluster: Cluster, exam: Exam) -> None:
    try:
        cluster.inspect(functools.partial(_examine, exam))
    except NbddpError as error:
        if not exam.findings.devices:
            raise
        exam.findings.cut_short(str(error).partition("\n")[0])
        exam.findings.note(f"The check was cut short: {' '.join(str(error).split())}")


def _conduct_here(survey: Survey) -> None:
    """Its jobs have clusters of their own. This run only shows their progress, and takes Stop."""
    run = FollowedRun(RunHeader("check"), RunMetrics(0))

    def conduct() -> None:
        try:
            survey.conduct(run)
        except BaseException as error:
            run.end(RunOutcome(error=error))
        run.end(RunOutcome())

    run.follow(TextView(), threading.Thread(target=conduct, name="nbddp-check", daemon=True).start)


def _examine(exam: Exam, inspection: Inspection) -> None:
    exam.conduct(bench := Bench(inspection, lambda step: f"Checking: {exam.describe(step)}"))
    hosts = tuple(dict.fromkeys(rank.host for rank in bench.ranks))
    planner = Planner(hosts, len(hosts))
    planner.record(hosts, blame.outcome_of(exam.findings, tests_links=bool(exam.findings.links)))
    blame.assign(exam.findings, planner)


def _for_cluster(place: object, options: dict[str, Any]) -> dict[str, Any]:
    options = {_GPU_TESTERS_NAMES.get(name, name): value for name, value in options.items()}
    known = [field.name for field in dataclasses.fields(Options)]
    for name in options.keys() - set(known):
        similar = difflib.get_close_matches(name, known, n=1)
        raise UsageError(f"check has no option {name}." + (f" Did you mean {similar[0]}?" if similar else ""))
    if options.get("keep") or options.get("idle"):
        raise UsageError("A check ends its own ranks, so it takes no --keep. For a kept cluster, attach and %ddp_check")
    if place is None:
        return options
    if (place := str(place).lower()) not in _PLACES:
        raise UsageError(f"--cluster {place}: expected slurm, ssh or local, or in Python a running Cluster.")
    if (place == "ssh") != bool(options.get("hosts") or options.get("hostfile")):
        raise UsageError(
            f"--cluster {place} {'needs' if place == 'ssh' else 'does not go with'} --hosts or --hostfile."
        )
    return options | {"slurm": place == "slurm"}
