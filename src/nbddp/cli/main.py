"""Parsing the command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbddp.cli import check, kept
from nbddp.cli.export import export
from nbddp.cli.notebook_file import NotebookFile
from nbddp.cli.run import attempts, detach
from nbddp.cli.run.notebook_run import NotebookRun, merged
from nbddp.cli.run.script_run import run_script
from nbddp.cli.run.text_notebooks import refuse_text_notebook
from nbddp.errors import NbddpError, UsageError
from nbddp.jupyter.arguments import cluster_parser, dashed, pass_to_sbatch, with_sbatch_glued
from nbddp.launch import choosing
from nbddp.launch.options import REMOTE_ONLY, SLURM_ONLY, Options


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["check"]:
        return check.main(words[1:])
    split = words.index("--") if "--" in words else len(words)
    parser = _parser()
    known, unknown = parser.parse_known_args(with_sbatch_glued(list(map(dashed, words[:split]))))
    if unknown := pass_to_sbatch(vars(known), unknown):
        parser.error(f"unknown argument {unknown[0]}. A script's own go last: nbddp run train.py -- --lr 0.1")
    options = vars(known)
    try:
        if "on_kept" in options:
            known.on_kept(known)
            return 0
        return int(options.pop("command")(options.pop("file"), options.pop("output"), words[split + 1 :], options))
    except (NbddpError, OSError) as error:
        print(f"nbddp: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nbddp", description="Run code on ranks, export a notebook, check devices, or see to kept clusters."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        parents=[cluster_parser("nbddp run")],
        allow_abbrev=False,
        help="run a script on ranks, or a notebook with no browser",
        description="It takes the options of %ddp_init, which override a notebook's own.",
        epilog="Examples: nbddp run train.py -n 4 -- --lr 0.1; nbddp run train.ipynb -n 4 --max-restarts 3",
    )
    run.add_argument("file", type=Path, help="a .py script or an .ipynb notebook")
    run.add_argument("--output", "-o", type=Path, help="where to save the notebook; by default, in place")
    run.add_argument("--max-restarts", type=int, default=0, metavar="N", help="start again after a rank dies")
    run.add_argument("--detach", action="store_true", help="submit the whole run to Slurm, and return")
    run.add_argument("--dry-run", action="store_true", help="print the script that Slurm would get")
    run.set_defaults(command=_run)
    exporting = commands.add_parser("export", allow_abbrev=False, help="write a notebook as a script for torchrun")
    exporting.add_argument("file", type=Path, help="an .ipynb notebook")
    exporting.add_argument("--output", "-o", type=Path, help="the script to write; by default, standard output")
    exporting.set_defaults(command=_export)
    commands.add_parser("check", help="find devices and links that are wrong, broken, silent or slow")
    kept.add_commands(commands)
    return parser


def _run(file: Path, output: Path | None, arguments: list[str], options: dict[str, Any]) -> int:
    max_restarts, detached, dry_run = map(options.pop, ("max_restarts", "detach", "dry_run"))
    if max_restarts < 0:
        raise UsageError(f"--max-restarts {max_restarts}: expected a whole number from 0 up. Try --max-restarts 3")
    if options.get("keep") or options.get("idle"):
        raise UsageError("nbddp run ends its ranks with the run, so it takes no --keep. Try nohup, or --slurm --detach")
    _check_paths(file, output)
    is_notebook = file.suffix.lower() == ".ipynb"
    if is_notebook and arguments:
        raise UsageError(f"A notebook takes no arguments, and got {arguments[0]}. Use environment variables.")
    if not is_notebook:
        refuse_text_notebook(file)
    if not is_notebook and output is not None:
        raise UsageError(f"--output is where a notebook is saved, and {file} is a script. Leave it out.")
    if output is not None:
        _refuse_other_file(output)
    if hosts := Options(hostfile=options.pop("hostfile", None)).hosts or Options(hosts=options.get("hosts")).hosts:
        options["hosts"] = hosts  # a notebook runs in its own folder, where a host file's path would mean another
    needs_own = is_notebook and (detached or dry_run or not options.keys().isdisjoint((*SLURM_ONLY, *REMOTE_ONLY)))
    # A mistake should not wait for the cell that has %ddp_init.
    checked = Options(**(merged(detach.own_options(file, detached or dry_run), options) if needs_own else options))
    notebook = NotebookRun(file, output or file, options) if is_notebook else None
    words = [f"--max-restarts={max_restarts}", *([f"--output={output}"] if output else []), str(file.absolute())]
    words += ["--", *arguments] if arguments else []
    if dry_run:
        print(detach.script(checked, file.stem, words)[0] if detached else choosing.dry_run(checked), end="")
    elif detached:
        detach.submit(checked, file.stem, words)
    else:
        return attempts.repeat(
            notebook.attempt if notebook else lambda _: run_script(file, arguments, options), max_restarts
        )
    return 0


def _export(file: Path, output: Path | None, arguments: list[str], options: dict[str, Any]) -> int:
    if arguments:
        raise UsageError(f"export takes no arguments after --, and got {arguments[0]}.")
    _check_paths(file, output)
    if output is not None and (output.suffix.lower() == ".ipynb" or (output.exists() and output.samefile(file))):
        raise UsageError(f"-o {output} would put a script in a notebook's place. Try -o {output.with_suffix('.py')}")
    script, left_out = export.export(file, output)
    if output is None:
        sys.stdout.buffer.write(script.encode())
    else:
        output.write_bytes(script.encode())
    for note in left_out:
        print(note, file=sys.stderr)
    return 0


def _refuse_other_file(output: Path) -> None:
    """Only a notebook may be replaced by one."""
    is_other = output.suffix.lower() == ".py"
    if output.suffix.lower() != ".ipynb" and output.is_file() and output.stat().st_size:
        try:
            NotebookFile(output)
        except UsageError:
            is_other = True
    if is_other:
        raise UsageError(
            f"-o {output} is where the notebook would be saved, with its outputs. Nothing was run. "
            f"Try -o {output.with_suffix('.ipynb')}, or for a script, nbddp export."
        )


def _check_paths(file: Path, output: Path | None) -> None:
    if not file.is_file():
        raise UsageError(f"There is no file {file}. Name a script or a notebook, as in: nbddp run train.py")
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise UsageError(f"-o {output}: expected the name of a file, in a folder that exists.")
