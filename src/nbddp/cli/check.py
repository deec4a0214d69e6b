"""``nbddp check``."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from nbddp.cli.run.attempts import Signals
from nbddp.errors import NbddpError
from nbddp.health.check import CheckStopped, check
from nbddp.health.rows import COULD_NOT_TEST
from nbddp.jupyter.arguments import cluster_parser, dashed, pass_to_sbatch, with_sbatch_glued
from nbddp.jupyter.check_magic import add_check_options

_DEFAULT_FOLDER = "results"
_EPILOG = """\
It takes the options of %ddp_init, spelt with - or _. Exit code: 0 healthy, 1 faults found, 2 could not test.

examples:
  nbddp check                                                 this machine
  nbddp check --hosts a,b --duration 10m                      a burn-in over SSH
  nbddp check --partition gpu --nodes 2 --parallel-tests 50   100 Slurm nodes, in pairs
"""


def main(words: Sequence[str]) -> int:
    """Returns the exit code."""
    options, signals = parse(words), _catch_signals()
    as_json = options.pop("json", False)
    if os.access(".", os.W_OK) and not os.path.isfile(_DEFAULT_FOLDER):
        options.setdefault("output_folder", _DEFAULT_FOLDER)
    code = None
    try:
        report = check(**options)
    except CheckStopped as stopped:
        report, code = stopped.report, 128 + (signals.received or [signal.SIGINT])[0]
    except (NbddpError, OSError) as error:
        print(f"nbddp: {error}", file=sys.stderr)
        return COULD_NOT_TEST
    except KeyboardInterrupt:
        return 128 + (signals.received or [signal.SIGINT])[0]
    print(report, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(report.to_json())
    return code or report.exit_code


def parse(words: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        "nbddp check",
        usage="%(prog)s [OPTIONS]",
        description="Test every device and link, and name those that are wrong, broken, silent or slow.",
        epilog=_EPILOG,
        parents=[add_check_options(cluster_parser("nbddp check"))],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--parallel-tests", type=int, metavar="N", help="how many jobs of --nodes hosts run at once")
    parser.add_argument("--cluster", metavar="WHERE", help="slurm, ssh or local; by default what the options imply")
    for theirs, ours in [("gpu-per-node", "gpus-per-node"), ("job-comment", "comment"), ("job-account", "account")]:
        parser.add_argument(f"--{theirs}", dest=ours.replace("-", "_"), help=f"gpu_tester's name for --{ours}")
    known, unknown = parser.parse_known_args(with_sbatch_glued(list(map(dashed, words))))
    options = vars(known)
    if unknown := pass_to_sbatch(options, unknown, "partition" in options or options.get("cluster") == "slurm"):
        parser.error(f"unknown argument {unknown[0]}. See nbddp check --help")
    return options


def _catch_signals() -> Signals:
    """They act as Ctrl-C, which ends every job."""
    signals = Signals()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & leaves it ignored
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signals.as_stop)
    return signals
