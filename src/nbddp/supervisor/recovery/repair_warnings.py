"""Telling the user what a repair changed, and naming all that it had to leave. Pure functions."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

from nbddp.audits import FollowerAudit, RankAudit, TrainingAudit, TrainingRepair, WrapperRepair
from nbddp.protocol import rank as p
from nbddp.results.warnings import RunWarning
from nbddp.supervisor.recovery.repairs import RunFault, Trainings, Wrappers, by_key, in_run, waiting_turn
from nbddp.supervisor.reports import by_ranks
from nbddp.wording import at, count, name_ranks, ranges, sentence

Counts = Mapping[int, int]
"""By rank."""

_WRAPPERS_OWN = (
    p.IN_BACKWARD,
    "(torch/nn/parallel/",
    "(torch/nn/modules/_functions.py",
    "(torch/distributed/fsdp/",
    "(nbddp/decentralized/",
)
_SPOILT_BY = {
    "torn": "its optimizer was cut in the middle of an update on {}",
    "aborted": "an update on {} may have used the gradients of an aborted collective",
    "half copied": "a copy to {} was cut short",
}


def explain(audits: Mapping[int, RankAudit], fault: RunFault, repair: p.Repair) -> list[RunWarning]:
    wrappers, trainings = by_key(audits, lambda a: a.wrappers), by_key(audits, lambda a: a.trainings)
    found = [
        warning
        for key, each in trainings.items()
        for describe in (_repaired, _left_apart, _of_schedule)
        for warning in describe(each, fault, repair.trainings[key])
    ]
    is_told = bool(found)
    for key, wrapper_repair in repair.wrappers.items():
        found += _of_wrapper(wrappers[key], wrapper_repair, is_told)
        found += _of_change_in_mid_step(wrappers[key], fault)
    if fault.is_coupled:
        found += _of_half_a_round(trainings, fault, repair)
    if fault.is_coupled or found:
        sources = [copy.source for each in repair.trainings.values() for copy in each.copies if copy.parts]
        found += _of_followers(by_key(audits, lambda a: a.followers), fault, sources)
        found += _of_counters(by_key(audits, lambda a: a.counters), fault, sources)
    return list({warning.text: warning for warning in found}.values())


def of_aborts(fault: RunFault, is_any_model_used: bool) -> Iterator[RunWarning]:
    """A wrapper's own collectives need no word: their results are gradients and activations, which are dropped."""
    sites = {}
    for rank, ops in fault.aborted.items():
        others = [op for op in ops if not (is_any_model_used and any(part in op.site for part in _WRAPPERS_OWN))]
        if others or not is_any_model_used:
            sites[rank] = others[0].site if others else ""
    for site, ranks in by_ranks(sites).items():
        yield _suspect(
            ranks,
            f"A collective was aborted on {name_ranks(ranks)}. Its output there holds nothing meaningful, "
            f"nor does any tensor that was computed from it.{at(site)}",
        )


def _suspect(ranks: Iterable[int], text: str) -> RunWarning:
    return RunWarning("suspect-state", sorted(ranks), sentence(text))


def _label(audit: TrainingAudit, keys: Iterable[str]) -> str:
    labels = (audit.parts[key].label or f"the parameters of {audit.label}" for key in keys)
    return " and ".join(dict.fromkeys(labels))


def _camps(values: Mapping[int, Hashable]) -> str:
    camps = defaultdict(list)
    for rank, value in values.items():
        camps[value].append(rank)
    return " against ".join(map(name_ranks, camps.values()))


def _counts(counts: Counts) -> str:
    return ", ".join(f"{counts[rank]:,} on rank {rank}" for rank in list(counts)[:8])


def _copy_command(names: Iterable[str], source: int, targets: Collection[int]) -> str:
    command = f"%ddp_copy {' '.join(dict.fromkeys(names))} --from {source} --to {ranges(targets)}"
    return f"If all should have rank {source}'s: {command}"


# --- Optimizers


def _repaired(audits: Trainings, _: RunFault, repair: TrainingRepair) -> Iterator[RunWarning]:
    for copy in repair.copies:
        source, targets = audits[copy.source], name_ranks(copy.targets)
        if not copy.parts:
            text = f"{targets} had not finished the step of {source.label}, and took rank {copy.source}'s schedule."
            yield RunWarning("repaired", list(copy.targets), sentence(text))
            continue
        state = " and optimizer state" if source.label and not source.is_sharded else ""
        when = f", after {count(source.updates, 'step')} of this run" if source.updates else ""
        text = f"so {targets} took the parameters{state} of rank {copy.source}{when}."
        if all(audits[rank].updates < source.updates for rank in copy.targets):
            text += " That finishes the update that was cut, so do not repeat it."
        elif all(audits[rank].updates >= source.updates for rank in copy.targets):
            text += " That undoes the step that was cut, so repeat it."
        label = _label(source, copy.parts)
        yield RunWarning("repaired", list(copy.targets), f"The replicas of {label} had come apart, {text}")
        if source.is_sharded:
            text = f"{source.label} is sharded, so its state cannot be mended, and may be a step off on {targets}."
            yield _suspect(copy.targets, f"{text} Load a checkpoint to be sure.")
        aborted = [rank for rank in copy.targets if audits[rank].spoilage == "aborted"]
        if aborted and any(source.parts[key].has_buffers for key in copy.parts):
            why = "the GPU went on from an aborted collective"
            yield _suspect(aborted, f"the buffers of {label} on {name_ranks(aborted)} are suspect: {why}.")
    if repair.steps_schedulers:
        owed = [rank for rank, audit in audits.items() if audit.is_owed_schedule]
        text = f"{audits[owed[0]].label} had stepped and its scheduler had not, so that was stepped too."
        yield RunWarning("repaired", owed, sentence(text))


def _left_apart(audits: Trainings, fault: RunFault, repair: TrainingRepair) -> Iterator[RunWarning]:
    if not in_run(audits, fault):
        return
    first = next(iter(in_run(audits, fault).values()))
    for key, part in first.parts.items():
        # What each rank has, once the copies are made.
        now = {rank: audit for rank, audit in audits.items() if key in audit.parts}
        now |= {rank: audits[copy.source] for copy in repair.copies if key in copy.parts for rank in copy.targets}
        inside, label = in_run(now, fault), _label(first, [key])
        spoilt = [rank for rank, audit in inside.items() if audit.spoilage]
        steps = {rank: audit.updates for rank, audit in inside.items()}
        # Stop may come before a loop's first collective. Only a rank that ran to its end shows that there is none.
        is_uneven = (fault.is_coupled or fault.cut == fault.ran) and len(set(steps.values())) > 1
        checksums = {rank: audit.parts[key].checksum for rank, audit in now.items()}
        if spoilt:
            why = _SPOILT_BY[inside[spoilt[0]].spoilage].format(name_ranks(spoilt))
            yield _cannot_mend(label, spoilt, why)
        elif part.kind == "sharded" and is_uneven:
            ahead = [rank for rank in steps if steps[rank] > min(steps.values())]
            yield _cannot_mend(label, ahead, f"the shards on {name_ranks(ahead)} are a step ahead")
        elif part.kind == "sharded" and first.is_unseen and len(set(in_run(checksums, fault).values())) > 1:
            yield _cannot_mend(label, inside, "its shards have not been updated equally often")
        elif part.kind == "plain" and is_uneven:
            beside = " that DDP does not replicate, and" if len(first.parts) > 1 else ", which"
            text = f"{first.label} updates {label}{beside} the fault left at different steps of this run"
            yield _suspect(inside, f"{text}: {_counts(steps)}. They may differ on purpose, so nothing was changed.")
        elif part.kind == "replicated" and len(set(checksums.values())) > 1:
            yield _replicas_differ(first, key, checksums, steps)


def _of_schedule(audits: Trainings, fault: RunFault, repair: TrainingRepair) -> Iterator[RunWarning]:
    """Where the ranks have made the same updates, but would make the next one differently."""
    now = in_run(audits, fault) | {rank: audits[copy.source] for copy in repair.copies for rank in copy.targets}
    if not fault.may_be_coupled or len({audit.updates for audit in now.values()}) != 1:
        return
    first, places = next(iter(now.values())), {rank: audit.schedule for rank, audit in now.items()}
    last, due = ({rank: a.settings.get(first.updates + n) for rank, a in now.items()} for n in (0, 1))
    if len(set(places.values())) > 1:
        if not (repair.copies or repair.steps_schedulers):
            yield _suspect(places, f"the schedule of {first.label} differs, {_camps(places)}. Nothing was changed.")
    elif first.updates and len(set(last.values())) == 1 < len(set(due.values())):
        source = next(rank for rank in due if due[rank] != last[rank])
        advice = f"Rank {source} has changed its own since. Do the same on the others before you train on."
        if all(part.kind == "replicated" and part.name for part in first.parts.values()) and not first.is_sharded:
            names = [*(part.name for part in first.parts.values()), *first.names]
            advice = _copy_command(names, source, due.keys() - {source})
        text = f"the learning rates or other settings of {first.label} were equal at its last update, and now differ"
        yield _suspect(due, f"{text}, {_camps(due)}. Nothing was changed. {advice}")


def _cannot_mend(label: str, ranks: Iterable[int], why: str) -> RunWarning:
    return _suspect(ranks, f"the weights of {label} are suspect and cannot be mended: {why}. Load a checkpoint.")


def _replicas_differ(audit: TrainingAudit, key: str, checksums: Counts, steps: Counts) -> RunWarning:
    source = max(steps, key=steps.__getitem__)
    made = f"Steps in this run: {_counts(steps)}. " if len(set(steps.values())) > 1 else ""
    others = [rank for rank in checksums if checksums[rank] != checksums[source]]
    models = [part.name for part in audit.parts.values()]
    advice = f"If all should have rank {source}'s: for p in model.parameters(): dist.broadcast(p.data, {source})"
    if audit.parts[key].name:
        names = [*filter(None, models), *audit.names] if all(models) else [audit.parts[key].name]
        advice = _copy_command(names, source, checksums.keys() - {source})
    return _suspect(
        others,
        f"the replicas of {_label(audit, [key])} differ, {_camps(checksums)}, and not just by a step that was cut. "
        f"{made}Nothing was changed. {advice}",
    )


def _of_half_a_round(trainings: Mapping[str, Trainings], fault: RunFault, repair: p.Repair) -> Iterator[RunWarning]:
    """Only one rank need be looked at: any that differs from it has been named already."""
    for rank in sorted(fault.ran)[:1]:
        own = {key: each[rank] for key, each in trainings.items() if rank in each}
        copies = [(key, copy) for key, each in repair.trainings.items() for copy in each.copies if rank in copy.targets]
        own |= {key: trainings[key][copy.source] for key, copy in copies if copy.parts}
        if fault.cut and (turn := waiting_turn(own, trainings)):
            done, due = (f"{own[key].label} ({_label(own[key], own[key].parts)})" for key in turn)
            text = f"the fault came between two updates: {done} has made its own, and {due} has not."
            yield _suspect(fault.ran, f"{text} Repeating the whole step makes the first one twice.")


# --- Wrappers, and what follows a model


def _of_wrapper(audits: Wrappers, repair: WrapperRepair, is_told: bool) -> Iterator[RunWarning]:
    first = next(iter(audits.values()))
    is_cut = any(audit.position.is_mid_step and audit.gradients_changed for audit in audits.values())
    if first.kind == "decentralized" and repair.reset:
        step = repair.reset.step
        if behind := [r for r, audit in audits.items() if audit.state.step < step or audit.state.is_mid_backward]:
            text = f"The step of {first.label} was cut short on {name_ranks(behind)}. Each rank keeps its own replica"
            yield RunWarning("repaired", behind, f"{text}, and all go on from step {step:,}.")
        if spoilt := [rank for rank, audit in audits.items() if audit.is_spoilt]:
            yield _cannot_mend(first.label, spoilt, f"an update was cut or aborted on {name_ranks(spoilt)}")
        return
    accumulates = any(audit.position.forwards_begun > audit.position.steps + 1 for audit in audits.values())
    if is_cut and not is_told and (accumulates or not any(audit.position.steps for audit in audits.values())):
        text = f"The gradients of {first.label} were cleared, since its step was cut short."
        text += " Repeat that step from its first batch." if accumulates else ""
        yield RunWarning("repaired", list(audits), text)
    if first.state.hook_state and repair.reset:
        text = f"the {first.state.hook_state} of the comm hook of {first.label} may hold part of the step that was cut."
        yield _suspect(audits, f"{text} Wrap the model again, with a new one.")


def _of_change_in_mid_step(audits: Wrappers, fault: RunFault) -> Iterator[RunWarning]:
    changed = [rank for rank, audit in audits.items() if audit.is_changed_mid_step and not audit.is_spoilt]
    first = next(iter(audits.values()))
    if first.kind != "decentralized" and (aborted := [rank for rank in changed if rank in fault.aborted]):
        why = f"they were changed in mid-step on {name_ranks(aborted)}, perhaps with an aborted collective's result"
        yield _cannot_mend(first.label, aborted, why)


def _of_followers(
    followers: Mapping[str, Mapping[int, FollowerAudit]], fault: RunFault, sources: list[int]
) -> Iterator[RunWarning]:
    told = set()
    for name, audits in followers.items():
        checksums = {rank: audit.checksum for rank, audit in audits.items()}
        if (identity := tuple(checksums.items())) in told:
            continue  # another name for the same tensors
        told.add(identity)
        has_gradients = any(audit.has_gradients for audit in audits.values())
        if len(set(checksums.values())) > 1 and (has_gradients or not any(a.is_trained for a in audits.values())):
            furthest = max(audits, key=lambda rank: (audits[rank].changes, rank not in fault.raised, -rank))
            source = next((rank for rank in sources if rank in audits), furthest)
            advice = _copy_command([name], source, audits.keys() - {source})
            if any(audit.is_sharded for audit in audits.values()):
                advice = "Load a checkpoint to be sure."
            text = f"`{name}` differs, {_camps(checksums)}. If it moves with each step, the fault left it a step apart."
            yield _suspect(audits, f"{text} Nothing was changed. {advice}")
        elif has_gradients and fault.is_regrouped:
            yield _suspect(audits, f"the gradients of `{name}` may be from the step that was cut. Zero them first.")


def _of_counters(counters: Mapping[str, Counts], fault: RunFault, sources: list[int]) -> Iterator[RunWarning]:
    """If every rank raised, none was left behind, and counts that differ are each rank's own."""
    for name, counts in counters.items() if fault.raised != fault.ran else ():
        if len(set(counts.values())) > 1:
            source = next((rank for rank in sources if rank in counts), max(counts, key=counts.__getitem__))
            text = f"`{name}` is {_counts(counts)}. If it counts steps, the fault left it apart. Nothing was changed."
            yield _suspect(counts, f"{text} {_copy_command([name], source, counts.keys() - {source})}")
