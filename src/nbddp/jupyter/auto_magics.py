"""``%ddp_auto`` and ``%%local``, and running a plain cell in auto mode."""

import contextlib
import os
from collections import defaultdict

from IPython.core.magic import cell_magic, line_magic, no_var_expand

from nbddp.errors import RankError
from nbddp.jupyter import segments
from nbddp.jupyter.arguments import Parser, auto_parser
from nbddp.jupyter.auto import routing_call
from nbddp.jupyter.segments import Place, Segment
from nbddp.jupyter.session import Session
from nbddp.wording import name_ranks


class AutoMagics(Session):
    """``Router`` has each plain cell call ``route``."""

    _ranks_folder: str | None = None

    @no_var_expand
    @line_magic
    def ddp_auto(self, line: str) -> None:
        """Have plain cells run on the ranks. %%local cells and nbddp's own magics stay in the notebook.

        %ddp_auto on
        %ddp_auto off
        """
        if state := self._parse(auto_parser(), line)["state"]:
            self.auto = state == "on" and bool(self._cluster())
            self._ranks_folder = self._cluster().look_up("folder", "") if self.auto else None
        print(
            "Plain cells run on the ranks; %%local keeps one here." if self.auto else "Plain cells run in the notebook."
        )

    @cell_magic
    def local(self, line: str, cell: str) -> None:
        """Run this cell in the notebook, even after %ddp_auto on.

        %%local
        print("only once")
        """
        Parser("%%local").parse(line, {})  # the router has dealt with every %%local that has nothing after it
        self.run_locally(cell, first_line=2)

    def route(self, cell: str, first_line: int = 1) -> object:
        """Returns the value of its last line, if that ran here."""
        value, has_explained = None, False
        for part in segments.split(cell, first_line):
            value = None
            if part.body is not None:
                self.run_locally(part.code + routing_call(part.body, part.first_line + 1), part.first_line)
                for name in part.assigned if self.auto else ():
                    self._cluster().push({name: self.shell.user_ns[name]})
            elif part.place is Place.NOTEBOOK or not self.auto:
                value = self.run_locally(self._as_ranks_see(part), part.first_line)
            elif part.place is Place.HOSTS and self._cluster().world_size > 1:
                has_explained |= self._run_once_on_each_host(part, has_explained, "_exit_code" in cell)
            else:
                self._run_on_ranks(part)
        return value

    def _as_ranks_see(self, part: Segment) -> str:
        """The code of a part that stays here, which is to work in the ranks' folder and with their variables."""
        if not (self.auto and (cluster := self.live_cluster())):
            return part.code
        self._follow_folder()
        line, newline, rest = part.code.partition("\n")
        if part.may_name_variables:
            line = cluster.pull(f"get_ipython().var_expand({line!r})")
        return line + newline + rest

    def _run_on_ranks(self, part: Segment) -> None:
        try:
            self._cluster().run(part.code, first_line=part.first_line)
        except RankError:
            self._follow_folder()
            raise
        self._follow_folder()

    def _follow_folder(self) -> None:
        """The user sees one notebook, so ``%%writefile``, ``%load`` and ``%pip`` work where ``%cd`` has gone."""
        folder = self._cluster().look_up("folder", "")
        if folder and self._ranks_folder not in (None, folder):
            with contextlib.suppress(OSError):  # it is on another host
                os.chdir(folder)
        self._ranks_folder = folder or self._ranks_folder

    def _run_once_on_each_host(self, part: Segment, has_explained: bool, needs_code: bool) -> bool:
        """Returns whether it did, and not on every rank."""
        cluster = self._cluster()
        seen = cluster.gather(f"get_ipython().command_as_seen({part.code!r})")
        by_host: dict[str, list[int]] = defaultdict(list)
        for rank, (host, *_) in enumerate(seen):
            by_host[host].append(rank)
        if len(set(seen)) > len(by_host):
            self._run_on_ranks(part)
            return False
        firsts = [ranks[0] for ranks in by_host.values()]
        if not has_explained and len(firsts) < len(seen):
            once = "once" if len(firsts) == 1 else "once on each host"
            self.notify(f"Shell commands run {once}, on {name_ranks(firsts)}. Under %%ddp they run on every rank.")
        self.is_running_command = True
        try:
            cluster.run(part.code, ranks=firsts, first_line=part.first_line)
        finally:
            self.is_running_command = False
        names = [*part.assigned, "_exit_code"] if needs_code and part.code.startswith("!") else part.assigned
        for first, *others in by_host.values():
            if names and others:
                cluster.push(cluster.fetch(names, first)[0], ranks=others)
        return True
