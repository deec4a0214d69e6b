"""Saving a kept cluster's results before it ends by itself, in the formats of ``to_csv`` and ``nbddp.save``."""

import asyncio
import os
import re
import socket
import time

from nbddp.errors import CheckpointError, NbddpError, RankDiedError
from nbddp.protocol import rank as p
from nbddp.protocol.rank import Clear
from nbddp.results.output import as_text
from nbddp.supervisor.driver import Driver
from nbddp.supervisor.history import RunHistory
from nbddp.supervisor.life import Life
from nbddp.supervisor.runs.run import Run
from nbddp.wording import name_ranks

_LONGEST_NAME = 100


class Saver:
    """A save that fails is tried again later, into the same folder."""

    def __init__(self, name: str, history: RunHistory, life: Life) -> None:
        self._name, self._history, self._life, self._folder = name, history, life, ""

    async def save(self, run: Run, driver: Driver) -> str:
        """Returns where it all is."""
        try:
            if not os.path.isdir(self._folder):  # beside the notebook, whose disk has room for models
                self._folder = os.path.join(self._life.folder, f"nbddp-{self._name}-{time.strftime('%Y%m%d-%H%M%S')}")
                os.mkdir(self._folder, 0o700)
            await asyncio.to_thread(self._write_history)
        except OSError as error:
            raise CheckpointError(f"{error.filename or self._folder}: {error.strerror}.") from None
        own = f"Its output and metrics are in {self._folder} on {socket.gethostname()}."
        if not driver.ranks.are_reachable:
            return f"{own} Its ranks had gone before, so there is no checkpoint."
        return " ".join([own, *await self._save_ranks(run, driver)])

    def _write_history(self) -> None:
        history = self._history
        with open(f"{self._folder}/output.txt", "w", encoding="utf-8", errors="backslashreplace") as file:
            for run in list(history.by_id.values()):
                print(f"--- {run.header.label}", file=file)
                file.writelines(as_text(output) + "\n" for output in run.outputs if not isinstance(output.item, Clear))
                if error := run.outcome and run.outcome.error:
                    print(f"{type(error).__name__}: {error}", file=file)
        history.results.metrics.to_csv(f"{self._folder}/metrics.csv")
        history.results.history.to_csv(f"{self._folder}/history.csv")
        for number, (name, metrics) in enumerate(history.results.runs.items(), 1):
            tame = re.sub(r"[^A-Za-z0-9_.=-]", "_", name)[:_LONGEST_NAME]
            metrics.to_csv(f"{self._folder}/metrics-{number}-{tame}.csv")

    async def _save_ranks(self, run: Run, driver: Driver) -> list[str]:
        """One checkpoint if all ranks hold the same objects. Else, as after a death, each writes what it has."""
        try:
            await driver.settle(run)
        except RankDiedError:
            await driver.settle(run)
        except NbddpError:
            pass  # the ranks may yet be read one by one
        living = {rank.spec.rank: rank for rank in driver.ranks.alive() if rank.info}
        held: dict[int, tuple[str, ...]] = await driver.read(run, dict.fromkeys(living, p.ListTrained()))
        together = driver.is_sound and len(set(held.values())) == 1
        files = {rank: "checkpoint.pt" if together else f"checkpoint-rank{rank}.pt" for rank in held if held[rank]}
        await driver.read(run, {rank: p.Save(self._folder, files.get(rank), together) for rank in living})
        texts = []
        for rank in list(files)[: 1 if together else None]:
            host = driver.ranks.launcher.hosts[living[rank].spec.node]
            whose = "" if together else f" of {name_ranks([rank])}"
            texts.append(f"{self._folder}/{files[rank]} on {host} has {', '.join(held[rank])}{whose}, for nbddp.load.")
        return texts or ["Its ranks held no model."]
