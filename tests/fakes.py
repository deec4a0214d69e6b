"""A supervisor with no process and no waiting: its clock, its ranks and its clients are made up.

A fake rank's "code" is a dict's repr: seconds of work (it logs a point each tenth of one), the ranks that then raise, and for
how many seconds it is deaf to Stop.
"""

import ast
import asyncio
import dataclasses
import itertools
import selectors
from array import array
from collections import Counter, defaultdict

from nbddp.audits import RankAudit
from nbddp.errors import LaunchError
from nbddp.launch import surroundings
from nbddp.launch.launcher import Launcher
from nbddp.launch.options import Options
from nbddp.protocol import client as c
from nbddp.protocol import codec
from nbddp.protocol import host as m
from nbddp.protocol import rank as p
from nbddp.supervisor.history import RunHistory
from nbddp.supervisor.lease import Lease
from nbddp.supervisor.loop import Supervisor

LAG_S = 0.001


class Clockwork(asyncio.SelectorEventLoop):
    """Where it would wait, its clock jumps."""

    def __init__(self):
        loop, self.now = self, 0.0

        class Jumping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits for ever"
                loop.now += max(timeout, 1e-6)
                return []

        super().__init__(Jumping())

    def time(self):
        return self.now

    def call_soon_threadsafe(self, callback, *args, context=None):
        return self.call_soon(callback, *args, context=context)

    def run_in_executor(self, executor, function, *args):
        (done := self.create_future()).set_result(function(*args))
        return done


def play(story):
    """Run ``story(world)``. An error that nobody awaits fails it too."""
    errors = []
    with asyncio.Runner(loop_factory=Clockwork) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))

        async def main():
            await story(World())

        runner.run(main())
    assert not errors, errors


class FakeRank:
    def __init__(self, spec, launcher):
        self.spec, self._launcher = spec, launcher
        self.variables, self._staged = {}, None
        self._tasks, self._serials, self._task = asyncio.Queue(), itertools.count(1), 0
        self._stopped, self._answers = 0, asyncio.Queue()
        self._ready_at = asyncio.get_running_loop().time() + launcher.world.start_s
        self.main = asyncio.create_task(self._serve())

    def hear(self, command):
        if asyncio.get_running_loop().time() < self._ready_at:
            return
        match command:
            case p.Hello():
                self._send(p.Ready(p.RankInfo(self.spec.rank, "fake", 1, "cpu", "gloo")))
            case p.Probe() | p.Hold():
                self._send(p.StateReport(p.RankState(next(self._serials)), is_answer=True))
            case p.Stop():
                self._stopped = command.task
                self._answers.put_nowait(None)
            case p.Answer():
                self._answers.put_nowait(command.text)
            case p.Task():
                self._tasks.put_nowait(command)
            case p.Exit():
                self._launcher.end(self.spec.name, 0)

    def _send(self, event):
        self._launcher.tell(p.Batch(self.spec.rank, self.spec.incarnation, self._task, (event,)))

    async def _serve(self):
        while True:
            task = await self._tasks.get()
            self._task = task.id
            await asyncio.sleep(self._launcher.world.slow_work_s.get(type(task.work), LAG_S))
            failure = await self._execute(task.work) if isinstance(task.work, p.Execute) else None
            self._send(p.Finished(task.id, p.RankState(next(self._serials)), failure, self._result(task.work)))

    async def _execute(self, cell):
        plan = {"s": 0, "raises": (), "deaf_s": 0, "asks": False} | ast.literal_eval(cell.code)
        if plan["asks"]:
            self._answers = asyncio.Queue()
            self._send(p.Ask(1, "Go on? ", password=False, debugger=False))
            self.variables["answer"] = await self._answers.get()
        for step in range(round(10 * plan["s"]) + 1):
            if self._stopped == self._task and step >= 10 * plan["deaf_s"]:
                return p.Failure("interrupt", "KeyboardInterrupt", "")
            self._send(p.Points({"step": 1}, array("q", [step]), array("d", [cell.cell_number]), 0))
            self._launcher.world.logged[cell.cell_number][self.spec.rank] += 1
            await asyncio.sleep(0.1)
        self._send(p.Text("stdout", "done\n"))
        return p.Failure("error", "ValueError", "") if self.spec.rank in plan["raises"] else None

    def _result(self, work):
        match work:
            case p.Stage():
                self._staged = bytes(work.payload.data)
            case p.Commit():
                self.variables |= {"x": self._staged} if work.keep else {}
                return p.Committed()
            case p.Fetch():
                return p.Payload(self.variables.get("x", b""))
            case p.ListGroups():
                return ()
            case p.Audit():
                return RankAudit()
        return None


class FakeLauncher(Launcher):
    def __init__(self, world):
        super().__init__()
        self.world, self.hosts, self.ranks = world, ("fake",), {}

    def tell(self, news):
        asyncio.get_running_loop().call_later(LAG_S, self._tell, 0, news)

    def end(self, name, status):
        if rank := self.ranks.pop(name, None):
            rank.main.cancel()
            self.tell(m.Exited(name, status, ""))

    def ask(self, node, request):
        match request:
            case m.Begin():
                machine, facts = m.Machine(8, {}, 256, "", 1, "/nowhere"), m.HostFacts(0, frozenset({"gloo"}))
                for news in (m.Started(m.CONTROLLER, 1), machine, m.Connected(), facts):
                    self.tell(news)
            case m.OpenStore():
                self.tell(m.StoreOpened(request.url))
            case m.StartRank(spec=spec) if spec.incarnation and not self.world.can_replace:
                self.tell(m.Exited(spec.name, 1, "no room"))
            case m.StartRank(spec=spec):
                self.ranks[spec.name] = FakeRank(spec, self)
                self.tell(m.Started(spec.name, 1))
            case m.Kill():
                self.end(request.spec.name, -9)
            case m.Deliver():
                for rank in filter(None, map(self.ranks.get, request.names)):
                    rank.hear(request.command)

    def close(self):
        for name in list(self.ranks):
            self.end(name, -9)


class FakeClient:
    """It keeps all that it is sent."""

    def __init__(self, world, drives):
        self._world, self.id = world, f"client {len(world.clients)}".encode()
        world.clients[self.id] = self
        self.outcomes, self.replies, self.moments, self.dismissal = {}, {}, {}, None
        self.lines, self.points = defaultdict(list), defaultdict(lambda: defaultdict(list))
        self.attached = self.ask(c.Attach(drives, "a test", pid=None)).value

    def take(self, event):
        match event:
            case c.Replay():
                self.take(event.progress)
            case c.Reply():
                self.replies[event.id] = event
            case c.Dismissed():
                self.dismissal = event.reason
            case c.RunProgress(run=run):
                self.moments[run] = event.moment
                self.lines[run] += [output.item.text for output in event.outputs]
                for rank, points in event.points:
                    self.points[run][rank] += zip(points.steps, points.values, strict=True)
                if event.outcome:
                    assert run not in self.outcomes, "a run ends once"
                    self.outcomes[run] = event.outcome

    def ask(self, body):
        """The reply, if it comes at once."""
        self._world.supervisor.handle(self.id, request := c.ClientRequest(body, next(self._world.ids)))
        return self.replies.get(request.id)

    def begin(self, order, ranks=(0, 1, 2)):
        if isinstance(order, dict):
            order = p.Execute(repr(order), next(self._world.ids))
        run = str(order.cell_number if isinstance(order, p.Execute) else next(self._world.ids))
        named = {"label": run, "name": run} if isinstance(order, p.Execute) else {}
        self.ask(c.BeginRun(c.RunHeader(run, tuple(ranks), **named), order))
        return run

    async def outcome(self, run, within_s=300):
        for _ in range(10 * within_s):
            if run in self.outcomes:
                return self.outcomes[run]
            await asyncio.sleep(0.1)
        raise AssertionError(f"run {run} has not ended: {self.moments.get(run)}")

    async def do(self, order, ranks=(0, 1, 2)):
        return await self.outcome(self.begin(order, ranks))

    def vanish(self):
        self._world.supervisor.forget(self.id)


class World:
    def __init__(self):
        self.clients, self.ids, self.launchers = {}, itertools.count(1), []
        self.logged = defaultdict(Counter)
        """How many points each rank has sent, by cell."""
        self.start_s, self.can_replace, self.can_launch, self.slow_work_s = 0.5, True, True, {}
        self.saves, self.save_error = 0, None
        self.supervisor = Supervisor(self._send, self._open_launcher, RunHistory(), "the.log")
        self.lease = Lease(self.supervisor, self._save)
        self._watching = asyncio.create_task(self.lease.watch())

    async def start(self, **options):
        client = self.attach()
        assert (await client.do(self.start_order(**options))).error is None
        return client

    def start_order(self, **options):
        return c.Start(dataclasses.replace(Options(nprocs=3, keep="fake"), **options), surroundings.current())

    def attach(self, drives=True):
        return FakeClient(self, drives)

    def rank(self, number):
        return next((rank for rank in self.launchers[-1].ranks.values() if rank.spec.rank == number), None)

    def kill(self, number):
        if rank := self.rank(number):
            self.launchers[-1].end(rank.spec.name, -9)

    def _send(self, client, event):
        self.clients[client].take(codec.decode(codec.encode(event)))

    async def _open_launcher(self, options):
        if not self.can_launch:
            raise LaunchError("No such host.")
        self.launchers.append(FakeLauncher(self))
        return self.launchers[-1]

    async def _save(self, run, driver):
        self.saves += 1
        await asyncio.sleep(5)
        if self.save_error:
            raise self.save_error
        return "Saved."


def push(value, ranks=(0, 1, 2)):
    return c.PushValues(dict.fromkeys(ranks, p.Stage(p.Payload(value))))
