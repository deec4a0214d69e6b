"""The IPython shell in which a rank runs cells."""

import asyncio
import bdb
import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from jupyter_client.jsonutil import json_default
from traitlets import Type

from nbddp import _ipython
from nbddp.protocol.rank import Clear, Display, Execute
from nbddp.rank import frames
from nbddp.rank.reporting.failures import describe
from nbddp.rank.safe_points import calls_users_code
from nbddp.rank.shell import habits
from nbddp.rank.shell.scripts import Scripts
from nbddp.wording import plain

_WIDGET = "application/vnd.jupyter.widget-view+json"
_REMEMBERED_CELLS = 100
_CELL_RUNNERS = ("run_code", "run_ast_nodes", "run_cell_async", "_run_cell", "safe_execfile", "safe_run_module")


class _Compiler(CachingCompiler):
    """Compiles the cells of a ``RankShell``.

    Its file names hold the cell's number. It forgets old cells that define nothing a traceback could pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self._forgettable: dict[str, None] = {}

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        name: str = super().cache(transformed_code, number, raw_code)
        if not re.search(r"\b(def|class|lambda)\b", transformed_code):
            self._forgettable[name] = self._forgettable.pop(name, None)
        if len(self._forgettable) > _REMEMBERED_CELLS:
            running = {frame.f_code.co_filename for frame in frames.outwards(sys._getframe())}  # under a live cell
            oldest = next(name for name in self._forgettable if name not in running)
            del self._forgettable[oldest]
            _ipython.forget_cell(self, oldest)
        return name


class _DisplayPublisher(ZMQDisplayPublisher):
    """Sends what a cell displays to the rank's reporter, in place of ipykernel's socket."""

    shell: "RankShell"

    def publish(self, data: Any, metadata: Any = None, *args: Any, **options: Any) -> None:
        if _WIDGET in data:
            data = {"text/plain": f"A widget made on a rank cannot be shown: {data.get('text/plain', '')[:60]}"}
        display_id = (options.get("transient") or {}).get("display_id")
        own_id = None if display_id is None else plain(display_id)
        self.shell.emit(Display(_as_json(data), _as_json(metadata or {}), own_id, bool(options.get("update"))))
        self.shell.after_output()

    def clear_output(self, wait: bool = False) -> None:
        self.shell.emit(Clear(bool(wait)))
        self.shell.after_output()


class _DisplayHook(ZMQShellDisplayHook):
    """Shows a cell's last value. ``Out`` would pin GPU memory, so only auto mode keeps any: the latest, as ``_``."""

    _kept: Any = ""

    def __call__(self, result: Any = None) -> None:
        shell: Any = self.shell
        if result is not None and not _ipython.ends_in_semicolon(shell.current_source):
            if shell.is_auto and shell.user_ns.get("_", self._kept) is self._kept:  # the user's own `_` stands
                shell.user_ns["_"] = self._kept = result
            data, metadata = shell.display_formatter.format(result)
            if data:
                shell.display_pub.publish(data, metadata)


class RankShell(_ipython.Shell, ZMQInteractiveShell):
    """The IPython shell in which ``Worker`` runs cells. It raises their errors and does not print them."""

    displayhook_class = Type(_DisplayHook)
    display_pub_class = Type(_DisplayPublisher)

    emit: Callable[[Display | Clear], None]
    after_output: Callable[[], None]
    scripts: Scripts
    current_source = ""
    is_auto = False
    is_rank = True
    _lines_above = 0
    _is_nested = False
    _error: BaseException | None = None

    def init_instance_attrs(self) -> None:
        self.compiler_class = _Compiler
        super().init_instance_attrs()

    def init_environment(self) -> None:
        super().init_environment()
        os.environ.setdefault("FORCE_COLOR", "1")  # for rich's live bars. Not every ipykernel sets it

    def init_display_pub(self) -> None:
        super().init_display_pub()
        self._own_publisher = self.display_pub

    def init_magics(self) -> None:
        super().init_magics()
        habits.refuse_notebook_magics(self)
        self.reloading = habits.Reloading(self)

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", _page, 0)  # for `obj?`

    def provide(self, **names: Any) -> None:
        """Define names that even ``%reset`` leaves."""
        self._provided = names
        self.user_ns.update(names)

    def init_user_ns(self) -> None:
        super().init_user_ns()
        self.user_ns.pop("open", None)  # IPython's own would hide from us which files a cell writes
        self.user_ns.update(getattr(self, "_provided", {}))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a live task, which runs a cell inside the cell that is running."""
        own = self.execution_count, self.current_source, self._error, self.display_pub, sys.displayhook
        self._is_nested, self.display_pub, sys.displayhook = (
            True,
            self._own_publisher,
            self.displayhook,
        )  # past %%capture
        try:
            with _ipython.autoreload_paused(self):  # it would change the code of the running loop
                yield
        finally:
            self.execution_count, self.current_source, self._error, self.display_pub, sys.displayhook = own
            self._is_nested = False

    @calls_users_code
    def execute(self, cell: Execute) -> None:
        """Run a cell, and raise what it raised."""
        self.execution_count, self._lines_above, self._error = cell.cell_number, cell.first_line - 1, None
        warnings.filterwarnings("ignore", message="To exit: use")
        self.is_auto = cell.habits.is_auto
        if not self._is_nested:
            self.reloading.follow(cell.habits.autoreload)
        with habits.outside_group(cell.code) if cell.habits.is_command else contextlib.nullcontext():
            result = self.run_cell(cell.code, store_history=False)
        if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
            sys.settrace(None)  # the user has stepped off the end of the cell
        error = result.error_before_exec or result.error_in_exec or self._error
        self.last_execution_result = self._error = result.error_before_exec = result.error_in_exec = None
        getattr(self.history_manager, "outputs", {}).clear()
        if error is not None:
            if not self._is_nested:
                _cancel_abandoned_await()
            try:
                raise error
            finally:
                del error  # or this frame and the traceback would keep each other, and the cell's tensors, alive

    def command_as_seen(self, command: str) -> tuple[str, ...]:
        """Auto mode pulls this, to learn whether one rank of each host can run the command for all."""
        return habits.command_as_seen(self, command)

    @calls_users_code
    def safe_execfile(self, fname: Any, *where: Any, **options: Any) -> None:
        folder = os.path.dirname(os.path.realpath(os.path.expanduser(fname)))
        with self.scripts.running(folder, is_included=bool(where) and where[0] is self.user_ns):
            super().safe_execfile(fname, *where, **options)

    @calls_users_code
    def safe_run_module(self, mod_name: str, where: dict[str, Any]) -> None:
        with self.scripts.running(os.curdir, is_included=where is self.user_ns):
            super().safe_run_module(mod_name, where)

    def transform_cell(self, raw_cell: str) -> str:
        # Blank lines stand in for the magic's own and for those that IPython drops, so that numbers match the editor's.
        dropped = raw_cell[: len(raw_cell) - len(raw_cell.lstrip())].count("\n")
        lines_above, self._lines_above = self._lines_above + dropped, 0
        self.current_source = super().transform_cell(raw_cell)
        return "\n" * lines_above + self.current_source

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        """The notebook shows errors. Those of a formatter or a callback, which do not fail the cell, are printed."""
        error = exc_tuple[1] if exc_tuple else sys.exception()
        caller = sys._getframe(1).f_code.co_name
        if caller in _CELL_RUNNERS or isinstance(error, KeyboardInterrupt):
            self._error = error  # %run and %%capture report an error and carry on, but the cell must fail
        elif error is not None and (failure := describe(error)):
            print(failure.traceback, file=sys.stderr)

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        pass

    def showindentationerror(self) -> None:
        pass

    def ask_exit(self) -> None:
        raise SystemExit

    def _tee(self, channel: str) -> Any:
        return contextlib.nullcontext()  # IPython would keep a copy of everything that is printed


def _as_json(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """As a kernel would send it. The user's own objects might not pickle here, or not unpickle in the supervisor."""
    forms = {}
    for kind, form in bundle.items():
        try:
            forms[plain(kind)] = form if type(form) is str else json.loads(json.dumps(form, default=json_default))
        except (TypeError, ValueError, RecursionError) as error:
            print(f"This value cannot be shown as {kind}: {error}", file=sys.stderr)
    if not isinstance(forms.get("text/plain", ""), str):
        forms["text/plain"] = str(forms["text/plain"])
    return forms


def _page(_shell: RankShell, data: Any, start: int = 0, screen_lines: int = 0) -> None:
    _shell.emit(Display({"text/plain": plain(data["text/plain"] if isinstance(data, dict) else data)}, {}))


def _cancel_abandoned_await() -> None:
    """Stop leaves a top-level ``await`` suspended, and it would resume in the middle of a later cell."""
    loop = _ipython.loop_of_cells()
    for task in asyncio.all_tasks(loop):
        if getattr(task.get_coro(), "__name__", "") == "run_cell_async":
            task.cancel()
            loop.run_until_complete(asyncio.wait([task], timeout=1))
