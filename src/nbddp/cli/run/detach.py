"""``nbddp run --detach``: the command itself becomes a batch job, and finds the job's nodes as its allocation."""

import ast
import contextlib
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbddp.cli import magic_lines
from nbddp.cli.notebook_file import NotebookFile
from nbddp.cli.statements import Statement
from nbddp.errors import LaunchError, UsageError
from nbddp.jupyter.arguments import cluster_parser
from nbddp.launch.choosing import slurm_request
from nbddp.launch.options import Options
from nbddp.launch.remote import preamble
from nbddp.launch.slurm import job
from nbddp.launch.slurm.request import batch_script, output_option


def script(options: Options, name: str, words: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The batch script that runs ``nbddp run WORDS``, and sbatch's options."""
    if not options.slurm:
        raise UsageError("--detach hands the run to Slurm. Add --slurm, and what to ask of it, such as --nodes 2")
    request = slurm_request(options)
    flags = request.with_defaults(f"--job-name={name}", "--no-requeue", "--open-mode=append")
    flags += ("--ntasks-per-node=1", output_option(str(Path.cwd()), "nbddp-%j.log"))
    # The set-up lines have run by then, and the nodes' tasks inherit what they did.
    own = options.changed(setup=(), sbatch=request.container).words_from(Options(setup=options.setup, slurm=True))
    # With a container, --python names the image's interpreter, and this command runs outside it.
    python = shlex.quote(sys.executable) if request.container else preamble.PYTHON
    command = shlex.join(["-P", "-m", "nbddp", "run", "--slurm", *own, *words])
    return batch_script(flags, request, [f"exec {python} {command}"]), flags


def submit(options: Options, name: str, words: Sequence[str]) -> None:
    own = job.submit(*script(options, name, words))
    if state := job.first_verdict(own):
        if state.is_hopeless:
            job.cancel(own)
            raise LaunchError(state.refusal())
        print(state.in_queue() if state.name == "PENDING" else f"Slurm job {own} is {state.name}.", file=sys.stderr)
    print(f"Submitted Slurm job {own}. Its output goes to nbddp-{own.number}.log. To end it: {own.how_to_cancel()}")


def own_options(notebook: Path, must_know: bool) -> dict[str, Any]:
    """Those of the notebook's first ``%ddp_init``, which may use constants that stand before it."""
    constants: dict[str, Any] = {}
    for cell in NotebookFile(notebook).cells:
        with contextlib.suppress(SyntaxError):
            for node in ast.parse(magic_lines.as_python(cell.source)).body:
                magic = magic_lines.magic_of(node)
                if magic and magic.starts_cluster():
                    return _parsed(magic.line, constants, must_know)
                constants = Statement("", ast.unparse(node)).constants_after(constants)
    return {}


def _parsed(line: str, constants: dict[str, Any], must_know: bool) -> dict[str, Any]:
    try:
        return cluster_parser("%ddp_init").parse(line, constants)
    except UsageError as error:
        if must_know:
            raise UsageError(
                f"{error}\nSlurm is asked before any cell runs, so use only plain constants there."
            ) from None
        return {}
