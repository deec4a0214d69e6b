"""Random loops with random faults, on one cluster. Each must end exact, or with a warning that names what is not.

CI runs a few. For a long run: python tests/loop_faults.py CASES [FIRST_SEED [RANKS [BACKEND]]]
"""

import contextlib
import io
import random
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import nbddp
from loops import STEPS, Fault, Loop
from support import stop_when

KINDS = ["ddp"] * 6 + ["join", "zero", "fsdp2", "fsdp2", "tensor parallel", "reduced by hand", "differing"]
FAULTS = ["error"] * 4 + ["stop", "stop", "deadlock", "leaving", "death", "death"]
# To leave is what join() is for. A cycle through a functional collective is not recognised: see docs/recovery.md.
NO_FAULTS = {("join", "leaving"), ("tensor parallel", "deadlock")}
ENDINGS = {"error": nbddp.RankError, "stop": KeyboardInterrupt, "death": nbddp.RankDiedError}
IMPORTS = "import loops, warnings; from loops import Fault, Loop; warnings.simplefilter('ignore')"
GOES_WITH = {"optimizer": "model", "scheduler": "optimizer", "scaler": "optimizer", "critic_optimizer": "critic"}


def draw(seed, ranks):
    chance = random.Random(seed)
    kind = chance.choice(KINDS)
    is_whole = kind in ("ddp", "reduced by hand", "differing")
    loop = Loop(
        kind,
        optimizer=chance.choice(["sgd", "adamw"]),
        scheduler=chance.choice(["", "exponential", "warm-up", "one cycle"]),
        micro_batches=chance.choice([1, 1, 2, 3]) if kind != "join" else 1,
        critic=chance.choice(["", "", "", "", "together", "in turns"]) if kind == "ddp" else "",
        freezes=is_whole and chance.random() < 0.3,
        has_ema=is_whole and chance.random() < 0.25,
        is_tied=chance.random() < 0.3,
        has_scaler=is_whole and chance.random() < 0.35,
        zeroes_first=chance.random() < 0.5,
    )
    rank = chance.randrange(ranks)
    step = chance.randrange(min(loop.steps_of(rank), STEPS - 2))  # the others have a step left to be stuck in
    faults = [fault for fault in FAULTS if (kind, fault) not in NO_FAULTS]
    return loop, Fault(chance.choice(faults), rank, step, chance.random())


def must_be_exact(loop, fault, later_points):
    """The objects for which a warning is no way out."""
    if loop.kind == "ddp":
        return {"model", *GOES_WITH, "critic"}
    last_collective = {"fsdp2": "after backward", "tensor parallel": "after forward"}.get(loop.kind)
    return {"model", *GOES_WITH} if fault.kind == "error" and last_collective in later_points else set()


def is_named(name, told):
    return f"`{name}`" in told or (name in GOES_WITH and is_named(GOES_WITH[name], told))


def is_same_but_for_rounding(one, other):
    """With three ranks, a gradient's place in DDP's buckets decides the order of its sum."""
    ours, theirs = (list(map(float, re.findall(r"-?\d[\d.]*(?:e[-+]\d+)?", text))) for text in (one, other))
    return ours == pytest.approx(theirs, rel=1e-5, abs=1e-6)


def suspicions(cluster):
    return " ".join(warning.text for warning in cluster.warnings if warning.code == "suspect-state")


def evaluate(cluster, expression, ranks):
    cluster.run(f"_value = {expression}", ranks=ranks)
    return {rank: cluster.pull("_value", rank) for rank in ranks}


def come_back_from_death(cluster, loop, dead):
    """As the error advises. Returns what the user is told, if the dead rank's state is gone for good."""
    if loop.is_sharded or loop.kind == "zero":  # building these takes all ranks
        cluster.run(IMPORTS, ranks=dead)
        with pytest.raises(nbddp.UsageError, match="sharded") as refusal:
            cluster.copy("model", "optimizer")
        return str(refusal.value)
    cluster.run(f"{IMPORTS}\nloops.build({loop}, globals())", ranks=dead)
    cluster.copy()
    return "Its own weights went with it." if loop.kind == "differing" else ""


def play(cluster, loop, fault, flag):
    """Returns whether the run ended exact."""
    everyone = list(range(cluster.world_size))
    cluster.run(IMPORTS)
    if fault.kind == "deadlock":
        cluster.run("unused_group = dist.new_group(); dist.barrier(unused_group)")
    reference = evaluate(cluster, f"loops.rehearse({loop}, globals())", everyone)
    points = reference[fault.rank]["points"][fault.step]
    point = int(fault.instant * len(points))
    cluster.run(f"loops.build({loop}, globals())")
    flag.unlink(missing_ok=True)
    with (
        stop_when(flag.exists) if fault.kind == "stop" else contextlib.nullcontext(),
        pytest.raises(ENDINGS.get(fault.kind, nbddp.DeadlockError)),
    ):
        cluster.run(f"loops.train_until_fault({loop}, globals(), {fault}, {point}, {str(flag)!r})")
    told = suspicions(cluster)
    living = [rank for rank in everyone if (fault.kind, rank) != ("death", fault.rank)]
    cluster.run("pass")  # a repair that had to wait for a fresh rank is made now
    told += suspicions(cluster)
    if fault.kind == "deadlock":
        cluster.run("dist.destroy_process_group(unused_group); del unused_group")
    context = f"at {points[point]!r}, and was told: {told!r}"

    for rank, (done, state) in evaluate(cluster, "done, loops.state(globals())", living).items():
        kept = [each["model"] for each in reference[rank]["states"][max(done - 1, 0) :]]
        is_torn = "`model` are suspect" in told
        assert state["model"] in kept or is_torn, f"rank {rank} lost more than a step {context}"
    if fault.kind == "death" and come_back_from_death(cluster, loop, fault.rank):
        return False
    told += suspicions(cluster)
    states = evaluate(cluster, "loops.state(globals())", everyone)

    # The warning says so if the step is to be repeated from its second update.
    half_done = {"critic", "critic_optimizer"} if "between two updates: `critic_optimizer`" in told else set()

    def differing(step):
        def expected(rank, name):
            return reference[rank]["states"][min(step + (name in half_done), loop.steps_of(rank))][name]

        names = reference[0]["end"]
        return {name for rank in everyone for name in names if states[rank].get(name) != expected(rank, name)}

    steps = range(fault.step, fault.step + 2)
    step = min(steps, key=lambda step: (len(differing(step) - {"ema"}), len(differing(step))))
    wrong = differing(step)
    if not wrong - {"ema"}:
        cluster.run(f"loops.train({loop}, globals(), {step}, is_half_done={bool(half_done)})")
        ends = evaluate(cluster, "loops.state(globals())", everyone)
        same = str.__eq__ if len(everyone) < 3 else is_same_but_for_rounding
        wrong = {name for r in everyone for name, end in reference[r]["end"].items() if not same(ends[r][name], end)}
    assert not wrong & must_be_exact(loop, fault, points[point + 1 :]), f"{wrong} are not exact {context}"
    assert all(is_named(name, told) for name in wrong), f"{wrong} are wrong {context}"
    return not wrong


def main(cases, first_seed=0, ranks=2, backend="gloo"):
    outcomes, seeds = defaultdict(Counter), range(int(first_seed), int(first_seed) + int(cases))
    options = {"device": "cpu"} if backend == "gloo" else {"backend": backend}
    with tempfile.TemporaryDirectory() as folder, nbddp.Cluster(int(ranks), **options) as cluster:
        for seed in seeds:
            loop, fault = draw(seed, int(ranks))
            output = io.StringIO()
            try:
                with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                    outcome = "exact" if play(cluster, loop, fault, Path(folder, "flag")) else "named"
                assert "could not be mended" not in output.getvalue(), output.getvalue()
            except (Exception, pytest.fail.Exception) as error:
                outcome = "failed"
                print(f"Seed {seed}: {loop}, {fault}\n    {type(error).__name__}: {error}", flush=True)
            outcomes[loop.kind][outcome] += 1
    total = sum(outcomes.values(), Counter())
    for kind, counts in [*sorted(outcomes.items()), ("all", total)]:
        print(f"{kind}: {counts.total()} cases, {counts['exact']} exact, {counts['named']} named")
    sys.exit(f"{total['failed']} failed" if total["failed"] else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
