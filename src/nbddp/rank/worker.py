"""A rank at work: the command thread answers at once, and the main thread does tasks one by one."""

import contextlib
import dataclasses
import gc
import os
import queue
import socket
import sys
from typing import Any, assert_never

import torch
import torch.distributed as dist

import nbddp
from nbddp import _torch
from nbddp._ipyparallel.engine import Engine
from nbddp.errors import UsageError
from nbddp.features import Feature
from nbddp.protocol import rank as p
from nbddp.rank import memory
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.checks.checks import Checks
from nbddp.rank.checks.names import NameCheck
from nbddp.rank.collectives.event_loops import EventLoops
from nbddp.rank.collectives.groups import Groups
from nbddp.rank.collectives.interceptor import Interceptor
from nbddp.rank.collectives.ledger import Ledger
from nbddp.rank.collectives.waits import Waits
from nbddp.rank.live import loop_variables
from nbddp.rank.live.pause import Pauser
from nbddp.rank.live.rates import RateWatch
from nbddp.rank.live.visit import Visits
from nbddp.rank.models import saving
from nbddp.rank.models.auditing import Auditor
from nbddp.rank.models.copying import Copier
from nbddp.rank.models.identities import Identities
from nbddp.rank.models.refilling import Refilling, SetUpEnded
from nbddp.rank.models.registry import Models
from nbddp.rank.models.repairing import Repairer
from nbddp.rank.models.updates import Updates
from nbddp.rank.nans.guard import NanGuard
from nbddp.rank.nccl.backlog import Backlog
from nbddp.rank.nccl.graphs import Graphs
from nbddp.rank.nccl.launches import Launches
from nbddp.rank.nccl.release import Releaser
from nbddp.rank.nccl.shortcuts import Shortcuts
from nbddp.rank.nccl.statistics import Statistics
from nbddp.rank.parking import Parking
from nbddp.rank.patches import batchnorm, cells, checks, gpus, recovery, scripts, timing
from nbddp.rank.patches.frameworks import Frameworks
from nbddp.rank.patches.launchers import Launchers
from nbddp.rank.patches.nans import stopping_on_nan
from nbddp.rank.patches.prompts import Prompter, post_mortem
from nbddp.rank.patches.watch import watching
from nbddp.rank.reporting import failures
from nbddp.rank.reporting.handled_errors import HandledErrors
from nbddp.rank.reporting.reporter import Reporter
from nbddp.rank.reporting.vitals import VitalsMeter
from nbddp.rank.safe_points import calls_users_code
from nbddp.rank.shell.lookup import Lookups
from nbddp.rank.shell.scripts import Scripts
from nbddp.rank.shell.shell import RankShell
from nbddp.rank.shell.variables import Variables
from nbddp.rank.steps import Steps
from nbddp.rank.stop import Stopper
from nbddp.rank.timing.meter import StepMeter
from nbddp.rank.timing.timer import StepTimer
from nbddp.train import aborts, epochs, sink
from nbddp.train.job import signals
from nbddp.wording import size


class Worker:
    """Builds and connects the parts of a rank, and then serves the supervisor's commands and tasks."""

    def __init__(self, spec: p.RankSpec, engine: Engine) -> None:
        self._spec, self._engine = spec, engine
        self._shell: RankShell = engine.shell
        self._tasks: queue.SimpleQueue[p.Task | p.Pause | None] = queue.SimpleQueue()
        self._ledger = Ledger()
        self._stopper = Stopper(self._ledger.issued)
        self._reporter = Reporter(spec, engine.send, self._after_output)
        self._groups, self._event_loops = Groups(spec, self._ledger), EventLoops(spec)
        self._models = Models()
        self._updates = Updates(self._models)
        self._refilling = Refilling(self._models, is_replacement=spec.incarnation > 0)
        self._parking, self._handled = Parking(self._tasks), HandledErrors(self._reporter.send_alone)
        self._variables = Variables(self._shell.user_ns, self._models)
        self._vitals, self._timer = VitalsMeter(spec.device), StepTimer(spec.device)
        self._backlog, self._graphs, self._releaser = Backlog(spec.device), Graphs(), Releaser()
        self._statistics = Statistics()
        self._boundary = StepBoundary(self._models, self._backlog, self._graphs)
        self._waits = Waits(self._groups, self._ledger, self._backlog, self._timer)
        self._launches = Launches(
            self._groups,
            self._ledger,
            self._waits,
            self._stopper,
            self._vitals,
            self._boundary,
            self._backlog,
            self._graphs,
            self._timer,
        )
        self._interceptor = Interceptor(self._groups, self._ledger, self._stopper, self._waits, self._launches)
        self._init_process_group = dist.init_process_group
        self._lookups = Lookups(self._shell, self._reporter.send_alone)
        self._last_error: BaseException | None = None
        self._is_last_error_a_guess = False
        # Its traceback holds activations, and perhaps an old wrapper, which must not meet the next step.
        self._models.on_use = lambda: setattr(self, "_last_error", None)
        self._connect_stop()
        self._interceptor.on_issue = self._handled.on_collective
        self._halt = p.Halt(-1, 0)
        self._patch()
        self._connect_checks()
        self._connect_timing()
        self._connect_live()
        self._connect_history()
        self._shell.emit, sink.current = self._reporter.display, self._reporter.metrics
        self._shell.after_output, sink.notify = self._after_output, self._reporter.notify
        self._shell.provide(
            rank=spec.rank,
            local_rank=int(spec.env["LOCAL_RANK"]),
            world_size=spec.world_size,
            device=torch.device(spec.device),
            torch=torch,
            dist=dist,
            nbddp=nbddp,
        )

    def _connect_stop(self) -> None:
        stopper = self._stopper
        self._boundary.between_steps.append(stopper.between_steps)
        self._boundary.before_forward.append(lambda _: stopper.before_clean_up())  # later, DDP could not be reset
        self._launches.batches.before_start = stopper.before_clean_up
        self._groups.on_refusal = self._backlog.on_refusal = self._releaser.on_release = stopper.raise_in_place_of_cut
        stopper.before_raising, stopper.park = self._before_interrupt, self._park

    def _connect_checks(self) -> None:
        spec, namespace, boundary = self._spec, self._shell.user_ns, self._boundary
        names = NameCheck(spec, self._shell, self._variables, self._reporter.evidence)
        own = self._checks = Checks(spec, self._models, namespace, self._groups.issued, self._reporter, names)
        self._updates.on_update = own.before_update
        self._ledger.on_issue.append(own.on_collective)
        boundary.on_input.append(own.on_input)
        boundary.before_backward.append(own.before_backward)
        boundary.after_backward.append(own.after_backward)
        checks.watch_imports(names)
        self._shell.scripts = Scripts(self._adopted, names.edited, self._begin_script)
        self._shell.reloading.edited = names.edited
        checks.watch_files(own)
        if spec.recovery:
            checks.watch_shuffles(own)

    def _connect_timing(self) -> None:
        timer, boundary = self._timer, self._boundary
        steps = self._steps = Steps(self._models, boundary, lambda: self._checks.pace)
        self._meter = StepMeter(timer, steps, self._spec.device)
        self._updates.on_updated = steps.after_update
        self._ledger.on_issue.append(timer.on_collective)
        steps.on_end.append(timer.end_step)
        boundary.before_forward.append(timer.before_forward)
        boundary.before_backward.append(timer.before_backward)
        boundary.before_update.append(timer.before_update)
        boundary.after_update.insert(0, timer.after_update)
        boundary.after_backward[:0] = [timer.after_backward]
        boundary.after_backward.append(steps.after_backward)
        if self._spec.recovery:
            timing.time_steps(timer, self._spec.device != "cpu")

    def _connect_live(self) -> None:
        pauser = self._pauser = Pauser(self._steps, lambda: self._reporter.flush(p.StateReport(self._state())))
        rates = self._rates = RateWatch(self._models)
        followers = self._stopper, self._releaser, self._boundary, self._checks, self._shell, self._adopted
        pauser.visit = Visits(
            *(self._spec, self._shell.user_ns, pauser, self._reporter, self._groups, self._models, self._variables),
            *(self._timer, rates, [follower.suspended for follower in followers], self._run_work, self._finished),
        ).visit
        self._steps.on_end.append(pauser.at_end_of_step)
        self._boundary.before_update.append(rates.before_update)

    def _connect_history(self) -> None:
        identities = self._identities = Identities(self._models, self._shell.user_ns, self._reporter.add)
        self._boundary.before_backward.append(identities.before_backward)
        self._boundary.after_update.append(identities.after_update)
        self._steps.on_end.append(identities.at_end_of_step)
        if Feature.WATCH not in _torch.without:
            self._boundary.hook_optimizers()

    def _finished(self, task: p.Task, value: Any, failure: p.Failure | None) -> p.Finished:
        return p.Finished(task.id, self._state(), failure, value, epochs.begun())

    def _before_interrupt(self) -> None:
        """The user's handler must not find the GPU stuck behind a collective, and be released from there."""
        self._backlog.outwait()
        self._releaser.cancel()

    def _park(self) -> None:
        def perform(task: p.Task) -> None:
            value, failure, _ = self._attempt(task)
            self._reporter.flush(self._finished(task, value, failure))

        self._models.hold()
        report = lambda: self._reporter.flush(p.StateReport(self._state()))  # noqa: E731
        with torch.inference_mode(False), self._adopted.suspended():
            self._parking.park(report, perform, has_given_up=lambda: not self._stopper.delivered)

    def _patch(self) -> None:
        recovery.remove_deadlines()
        if self._spec.recovery:
            self._kernels = recovery.watch_collectives(self._groups, self._interceptor, self._waits)
            recovery.watch_models(self._models, self._updates, self._refilling, self._boundary)
            recovery.watch_backward(self._models, self._stopper, self._boundary)
            self._boundary.hook_optimizers()
        if self._spec.device == "cpu":
            batchnorm.allow_on_cpu()
        else:
            self._patch_for_gpu()
        self._adopted, self._once_only = scripts.RanksGroup(self._spec, self._groups), scripts.OnceOnlyCalls()
        self._launchers = Launchers(self._adopted, resizing="%ddp_restart --nprocs")
        self._launchers.one_rank_may_spawn, self._launchers.on_launch = True, self._begin_script
        cells.treat_cells_as_files()
        self._prompter = Prompter(self._reporter.flush)
        self._frameworks = Frameworks(self._spec.world_size, self._models)

    def _begin_script(self) -> None:
        """A cell, a script and a launcher's function each take their process to be new."""
        self._once_only.begin()
        self._frameworks.begin(self._launchers.ranks_in_run)

    def _patch_for_gpu(self) -> None:
        gpus.warn_of_late_settings(self._spec)
        gpus.tell_barriers_the_device(self._spec)
        if self._spec.recovery:
            shortcuts = Shortcuts(self._groups, self._ledger, self._launches, self._interceptor)
            gpus.watch_nccl(self._launches, shortcuts, self._backlog)
            gpus.guard_against_aborted_results(self._backlog, self._releaser, self._stopper)
            self._boundary.before_forward.append(self._statistics.keep)
            self._backlog.on_completion = self._statistics.forget
            self._releaser.listen()
            aborts.watch()

    def serve(self) -> None:
        self._reporter.start(self._on_tick)
        self._engine.serve(self._on_command)
        while (task := self._tasks.get()) is not None:
            if isinstance(task, p.Task):
                self._perform(task)
            else:
                self._pauser.when_idle(task)
            del task  # a push's gigabytes

    def _on_tick(self) -> list[p.Event | None]:
        stall = p.StateReport(self._state()) if self._ledger.has_newly_stalled() else None
        self._meter.tick()
        self._event_loops.tick()
        vitals = self._vitals.read_if_due(self._ledger.waiting())
        return [stall, vitals, vitals and self._meter.take()]  # a message of their own would cost more than they do

    def _state(self) -> p.RankState:
        return self._ledger.state(
            p.RankState(
                interrupted=self._stopper.delivered,
                spoiled=self._backlog.is_spoiled,
                timeouts_s=self._groups.timeouts_s(),
                parking=self._parking.number,
                is_newcomer=self._refilling.is_newcomer,
                is_empty=self._refilling.is_empty,
                job=signals.job_in_progress(),
                paused_for=self._pauser.paused_for,
                steps=self._steps.done,
                step_s=self._timer.step_s,
            )
        )

    def _after_output(self) -> None:
        self._releaser.raise_if_due()
        self._pauser.raise_if_stopped()
        self._stopper.after_output(sys._getframe(1).f_back)

    def _spoil(self, is_late: bool) -> None:
        self._backlog.spoil(is_late)
        self._reporter.drop_what_gpu_owes()
        self._releaser.release()

    def _on_command(self, command: p.Command) -> None:
        match command:
            case p.Task():
                (self._pauser.give if command.live else self._tasks.put)(command)
            case p.Pause():
                self._pauser.ask(command)
                self._tasks.put(command)  # for when the run has ended here
                self._reporter.send_alone(p.StateReport(self._state(), is_answer=True))
            case p.Proceed():
                self._pauser.proceed()
            case p.Exit():
                self._tasks.put(None)
            case p.Hello():
                spec = self._spec
                info = p.RankInfo(spec.rank, socket.gethostname(), os.getpid(), spec.device, spec.backend)
                self._reporter.send_alone(p.Ready(info))
            case p.Probe():
                self._reporter.send_alone(p.StateReport(self._state(), is_answer=True))
            case p.Hold():
                self._stopper.hold(command.task)
                self._reporter.send_alone(p.StateReport(self._state(), is_answer=True))
            case p.Stop():
                own = {c: issued for c, issued in command.issued.items() if self._spec.rank in c.members}
                self._stopper.stop(command.task, own, command.grace_s, command.parks)
            case p.Halt():
                self._halt = self._halt if self._halt.task == command.task else command
                self._reporter.send_alone(p.StateReport(self._state(), is_answer=True))
            case p.Resume():
                self._forget_fault()
                self._parking.resume()
            case p.Answer():
                self._prompter.answer(command)
            case p.LookUp():
                self._lookups.start(command)
            case p.Seal():
                uses_nccl = self._groups.seal(command.groups)
                is_ahead = any(self._ledger.issued(c) > final for c, final in command.final_counts.items())
                if uses_nccl and (is_ahead or not self._backlog.drains(command.drain_s)):
                    self._spoil(is_late=False)
                self._reporter.send_alone(p.StateReport(self._state(), is_answer=True))
            case p.Release():
                if self._spec.rank in command.unsealed and self._groups.seal(command.groups):
                    self._spoil(is_late=True)
                self._groups.cut(command.groups)
                if command.groups is None:  # a rank has died, so nothing will be repaired until this run has ended
                    self._parking.resume()
            case _:
                assert_never(command)

    def _perform(self, task: p.Task) -> None:
        self._stopper.begin(task.id)
        self._vitals.begin()
        self._reporter.begin(task.id, is_run=isinstance(task.work, p.Execute | p.Call))
        _torch.set_groups_made(max(task.groups_made, _torch.groups_made()))
        epochs.catch_up(task.epochs, task.id, is_on_all=task.ranks == self._spec.world_size)
        self._interceptor.check_collectives = task.settings.check_collectives
        value, failure, out_of_memory = self._attempt(task)
        self._adopted.show()  # Stop may have cut a script's end short
        if out_of_memory:
            gc.collect()  # the failed cell's frames sit in reference cycles, and its tensors with them
        if failure:
            self._launches.batches.abandon()
        try:
            self._checks.end(has_succeeded=not failure and not self._backlog.is_spoiled)
            self._reporter.await_gpu(for_evidence=not failure)
            if not failure:
                self._timer.read_passed()
        except RuntimeError as error:  # CUDA's errors come late
            failure = failure if failure and failure.ruined_device else failures.describe(error)
        self._reporter.add(self._meter.end())
        self._ledger.end()
        self._models.end()
        self._updates.end()
        self._groups.drop_destroyed()
        self._rates.end()
        self._reporter.end(self._finished(task, value, failure))

    @calls_users_code
    def _attempt(self, task: p.Task) -> tuple[Any, p.Failure | None, bool]:
        try:
            if not isinstance(task.work, p.UserWork):
                with self._models.pinned():
                    return self._run_own_work(task.work), None, False
            if task.only_reads:
                with self._stopper.stoppable():
                    return self._run_user_work(task.work), None, False
            self._ledger.begin()
            self._models.begin(task.id)
            self._forget_fault()
            self._handled.begin()
            self._identities.begin()
            self._variables.begin()
            self._refilling.alone = task.alone
            self._launchers.ranks_in_run = task.ranks
            self._begin_script()
            self._boundary.begin(waits=not task.settings.run_ahead and self._spec.world_size > 1)
            if isinstance(task.work, p.Execute | p.Call):
                self._checks.begin(task.work if isinstance(task.work, p.Execute) else None, task.settings.checks)
            with self._guarding(task), self._stopper.stoppable(), self._releaser.armed():
                return self._run_user_work(task.work), None, False
        except SetUpEnded:
            print("The model has no weights yet, so the cell ends at its first use. Next: %ddp_copy")
            return None, None, False
        except BaseException as error:
            if isinstance(error, UsageError) and isinstance(
                task.work, p.Fetch | p.Stage | p.MeasureMemory | p.Debug | p.Save
            ):
                return None, p.Failure("refusal", "UsageError", str(error)), False
            failure, out_of_memory = failures.describe(error), failures.is_out_of_memory(error)
            if failure and self._is_a_consequence(error, failure):
                failure = dataclasses.replace(failure, kind="group", is_guess=False)
            if failure and out_of_memory and Feature.MEMORY not in _torch.without:
                holders = memory.top_three(self._spec.device, self._shell.user_ns, self._models, error)
                failure = dataclasses.replace(failure, holders=holders)
            if failure and not out_of_memory:
                self._models.hold()
            if failure and not isinstance(task.work, p.Debug):
                own = error if failure.kind == "error" or failure.is_guess else None
                self._last_error = None if out_of_memory else failures.handled_error(error) or own
                self._is_last_error_a_guess = failure.is_guess and self._last_error is error
            return None, failure, out_of_memory

    def _guarding(self, task: p.Task) -> contextlib.AbstractContextManager[None]:
        if not (isinstance(task.work, p.Execute) and task.work.stop_on_nan):
            return contextlib.nullcontext()
        parts = self._spec.device, self._shell.user_ns, self._checks.pace, self._boundary, self._backlog
        guard = NanGuard(*parts, halted_at=lambda: self._halt.passes if self._halt.task == task.id else None)
        return stopping_on_nan(guard, self._boundary, self._interceptor)

    def _forget_fault(self) -> None:
        self._groups.has_broken_backward = False
        self._backlog.begin()
        self._statistics.begin()
        with _torch.without_function_modes():  # one of the user's that raises must not keep every cell from running
            self._models.forget_activity()
            self._updates.begin()

    def _is_a_consequence(self, error: BaseException, failure: p.Failure) -> bool:
        """Whether an error comes from a cut, though it does not say so."""
        if failure.kind == "interrupt" or failures.is_from_raise_statement(error):
            return False
        if self._groups.has_broken_backward and isinstance(error, RuntimeError):
            return True
        return self._backlog.is_spoiled and failure.kind == "error" and not failure.ruined_device

    @calls_users_code
    def _run_work(self, work: p.Work) -> Any:
        return self._run_user_work(work) if isinstance(work, p.UserWork) else self._run_own_work(work)

    @calls_users_code
    def _run_user_work(self, work: p.UserWork) -> Any:
        match work:
            case p.Execute():
                with watching(work.watch, self._shell.user_ns, self._boundary):
                    return self._shell.execute(work)
            case p.Call():
                return self._variables.call(work.payload)
            case p.Stage():
                return self._variables.stage(work)
            case p.Fetch():
                payload = self._variables.fetch(work)
                if payload and payload.nbytes >= p.LARGE_BYTES:
                    self._reporter.flush(p.Activity(f"Receiving {size(payload.nbytes)} from rank {self._spec.rank}"))
                return payload
            case p.MeasureMemory():
                _torch.require(Feature.MEMORY)
                stack = loop_variables.users_frames(sys._getframe())
                return memory.measure(self._spec.device, self._shell.user_ns, self._models, stack)
            case p.Debug():
                return post_mortem(self._last_error)
            case p.ListTrained():
                return tuple(saving.trained(self._shell.user_ns, self._models))
            case p.Save():
                return saving.write(work, saving.trained(self._shell.user_ns, self._models), self._spec)
            case _:
                assert_never(work)

    def _run_own_work(self, work: p.OwnWork) -> Any:
        everything = self._models, self._updates, self._shell.user_ns
        match work:
            case p.Commit():
                committed = self._variables.commit(work.keep)
                self._refilling.is_empty &= not committed.models
                return committed
            case p.Join():
                return self._groups.join(self._init_process_group)
            case p.ListGroups():
                return self._groups.specs()
            case p.Reform():
                names = {spec.name for spec in work.groups} | work.forget
                self._models.before_reform(names)
                self._backlog.before_reform()
                dropped = self._graphs.drop(names)
                self._groups.reform(work)
                self._models.after_reform()
                if self._backlog.is_spoiled:
                    self._statistics.restore()
                return dropped
            case p.Audit():
                if self._is_last_error_a_guess and self._spec.rank in work.released:
                    self._last_error = None
                return Auditor(*everything).audit(work, self._boundary.is_tainted(), self._boundary.has_compiled_step)
            case p.Repair():
                return Repairer(self._spec.rank, *everything).repair(work)
            case p.ListHoldings():
                return Copier(self._spec.rank, *everything).survey(work.names)
            case p.Fill():
                keys = Copier(self._spec.rank, *everything).fill(work)
                self._refilling.is_empty &= self._spec.rank not in work.targets
                return keys
            case _:
                assert_never(work)
