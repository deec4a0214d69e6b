"""A repair overwrites only what was equal before the step that was cut, and names the rest."""

import re

import pytest

import nbddp
from support import stop_when

SET_UP = """
import contextlib, copy, pathlib, time
from torch import nn
DDP = nn.parallel.DistributedDataParallel

def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))

def fresh(wrap=DDP, **options):
    global model, optimizer
    globals().pop("ema", None)
    model = wrap(net(), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.8)

def loss(of, step):
    return (of(torch.randn(5, 4, generator=torch.Generator().manual_seed(2 * step + rank))) - 1).square().mean()

def train(steps, of=None, failing=None, after=lambda: None):
    for step in steps:
        optimizer.zero_grad(); loss(of or model, step).backward()
        if (rank, step) == failing: raise ValueError("bad batch")
        optimizer.step(); after()

def numbers(*values):
    tensors = [t for value in values for t in (value.parameters() if isinstance(value, nn.Module) else value)]
    return [t.tolist() for t in tensors]

def everything():
    return numbers(model, [s["momentum_buffer"] for s in optimizer.state.values()]), optimizer.param_groups[0]["lr"]
"""


@pytest.fixture(scope="module")
def cluster(pair):
    pair.run(SET_UP)
    return pair


def fail(cluster, code, **options):
    """Returns the warnings' texts by their codes."""
    with pytest.raises(nbddp.RankError):
        cluster.run(code, **options)
    codes = {warning.code for warning in cluster.warnings}
    return {code: "\n".join(w.text for w in cluster.warnings if w.code == code) for code in codes}


def each(cluster, expression):
    cluster.run(f"_value = {expression}")
    return cluster.gather("_value")


def alike(cluster, expression):
    first, second = each(cluster, expression)
    return first == second


def copy_as_advised(cluster, text):
    names, source, targets = re.search(r"%ddp_copy (.*) --from (\d) --to (\d)", text).groups()
    cluster.copy(*names.split(), source=int(source), ranks=targets)


def test_the_step_that_was_cut_is_undone_and_that_is_a_warning(cluster):
    cluster.run("fresh(); train(range(3)); expected = everything()")
    assert fail(cluster, "fresh(); train(range(9), failing=(1, 3))").keys() == {"repaired"}
    assert [warning.ranks for warning in cluster.warnings] == [[0]]
    assert each(cluster, "everything() == expected") == [True, True] and not cluster.warnings


@pytest.mark.parametrize(
    ("code", "ranks"),
    [
        ("train(range(40), model.module); kept = everything(); tpyo", [0]),
        ("train(range(40), model.module); kept = everything(); tpyo", [1]),
        ("optimizer.param_groups[0]['lr'] /= 1 + rank; train(range(9)); kept = everything(); tpyo", None),
        ("train(range(rank, 20), model.module); kept = everything(); dist.barrier(); tpyo", None),
        (
            "train(range(9)); rank or model.module.load_state_dict(net().state_dict()); kept = everything(); rank or x",
            None,
        ),
        ("train(range(9)); rank and model.module[0].bias.data.mul_(2); kept = everything(); rank and x", None),
    ],
)
def test_what_differs_on_purpose_is_left_and_the_warnings_command_copies_it(cluster, code, ranks):
    cluster.run("fresh(); train(range(2)); kept = everything()")
    told = fail(cluster, code, ranks=ranks)
    assert each(cluster, "everything() == kept") == [True, True] and "repaired" not in told
    copy_as_advised(cluster, told["suspect-state"])
    cluster.run("train(range(3))")
    assert alike(cluster, "everything()")


def test_weights_that_were_swapped_in_after_the_update_are_not_overwritten(cluster):
    """Rank 0 is a step ahead, as in the case that is undone. But its weights are no longer that step's."""
    cluster.run("fresh(); other = [torch.full_like(p, 7) for p in model.parameters()]")
    swap = "lambda: [p.data.copy_(q) for p, q in zip(model.parameters(), other)]"
    told = fail(cluster, f"train(range(3)); train([3], failing=(1, 3), after={swap}); dist.barrier()")
    assert each(cluster, "numbers(model) == numbers(other)") == [True, False] and "`model`" in told["suspect-state"]


def test_an_error_under_join_costs_no_step(cluster):
    code = """
fresh()
with model.join():
    train(range([60, 4][rank]), failing=(0, 50), after=lambda: globals().update(kept=numbers(model)))
"""
    told = fail(cluster, code)
    assert each(cluster, "numbers(model) == kept") == [True, True] and "--from 0 --to 1" in told["suspect-state"]
    copy_as_advised(cluster, told["suspect-state"])
    cluster.run("train(range(3))")
    assert alike(cluster, "everything()")


@pytest.mark.parametrize("failing_step", [0, 1, 4])
def test_a_wrapper_reduces_what_it_was_built_to_whatever_was_frozen_at_the_fault(cluster, failing_step):
    cluster.run("fresh(find_unused_parameters=True); model.module[0].requires_grad_(False)")
    fail(cluster, f"train(range({failing_step})); rank and x; train([9])")
    assert each(cluster, "model.module[0].weight.requires_grad") == [False, False]
    cluster.run("model.requires_grad_(True); before = numbers(model.module[0]); train(range(5))")
    assert alike(cluster, "numbers(model)") and each(cluster, "numbers(model.module[0]) != before") == [True, True]


def test_a_reducer_that_cannot_be_rebuilt_is_left_working(cluster, capsys):
    cluster.run("fresh(); model._build_debug_param_to_name_mapping = None")
    fail(cluster, "rank and x; train([0])")
    assert "could not be mended" in capsys.readouterr().out
    cluster.run("nbddp.check_replicas(model); train(range(4))")
    assert alike(cluster, "numbers(model)")


def test_stop_between_two_ranks_forward_passes_leaves_no_reducer_armed(cluster, tmp_path):
    cluster.run(
        f"""
fresh()
def pause(*_):
    pathlib.Path({str(tmp_path)!r}, str(rank)).touch(); time.sleep(1000)
def accumulate(steps, pausing=None):
    for step in range(steps):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            if (step, rank) == (pausing, 1):
                with model.module.register_forward_pre_hook(pause): loss(model, step)
            value = loss(model, step)
            step == pausing and pause()
            value.backward()
        if step % 2: optimizer.step(); optimizer.zero_grad()
"""
    )
    cluster.run("accumulate(6); accumulate(10); expected = everything(); fresh()")
    with stop_when(lambda: len(list(tmp_path.iterdir())) == 2), pytest.raises(KeyboardInterrupt):
        cluster.run("accumulate(99, pausing=7)")
    assert each(cluster, "accumulate(10) or everything() == expected") == [True, True]


FASTAIS = """
class Own:
    def __init__(self, parameters): self.state = {p: {"speed": torch.zeros_like(p)} for p in parameters}
    def zero_grad(self): model.zero_grad()
    def step(self):
        for p, state in self.state.items(): p.data -= 0.02 * state["speed"].mul_(0.8).add_(p.grad)
optimizer = Own(model.parameters())
"""


@pytest.mark.parametrize(
    ("set_up", "after", "name"),
    [
        ("ema = torch.optim.swa_utils.AveragedModel(model.module)", "ema.update_parameters(model.module)", "ema"),
        (
            "ema = copy.deepcopy(model.module.state_dict())",
            "[ema[k].lerp_(p.data, 0.1) for k, p in model.module.named_parameters()]",
            "ema",
        ),
        (
            "ema = [p.detach().clone() for p in model.parameters()]",
            "[e.lerp_(p.data, 0.1) for e, p in zip(ema, model.parameters())]",
            "ema",
        ),
        (FASTAIS, "None", "optimizer"),
    ],
)
def test_what_follows_the_model_unseen_is_named_and_can_be_copied_as_advised(cluster, set_up, after, name):
    cluster.run(f"fresh()\n{set_up}")
    told = fail(cluster, f"train(range(9), failing=(1, 4), after=lambda: {after})")
    (line,) = told["suspect-state"].splitlines()
    assert line.startswith(f"`{name}` differs") and "optimizer state" not in told["repaired"] * (name == "optimizer")
    copy_as_advised(cluster, line)
    cluster.run(f"train(range(4, 9), after=lambda: {after})")
    assert alike(cluster, "numbers(model, ema.values() if isinstance(ema := globals().get('ema', []), dict) else ema)")


@pytest.mark.parametrize(
    "body",
    [
        "train([count], failing=failing and (1, 3)); count += 1",
        "train([count]); assert not failing or (rank, count) != (0, 2); count = count + 1",
    ],
    ids=["before the update", "after it"],
)
def test_a_count_of_steps_that_the_fault_left_apart_is_named(cluster, body):
    loop = f"while count < 6: {body}"
    cluster.run(f"fresh(); count, failing = 0, None\n{loop}")
    expected = each(cluster, "everything()")
    told = fail(cluster, f"fresh(); count, failing = 0, True\n{loop}")
    copy_as_advised(cluster, told["suspect-state"])
    cluster.run(f"failing = None\n{loop}\ndel count")
    assert each(cluster, "everything()") == expected


def test_what_each_rank_adds_up_for_itself_gets_no_warning_after_a_typo(cluster):
    code = "fresh(); hits, total = rank, torch.zeros(1); train(range(2)); hits += 1; total += rank; typo"
    assert fail(cluster, code) == {}
    cluster.run("del hits, total")


def test_a_rate_that_only_some_ranks_had_lowered_by_hand_is_named(cluster):
    lower = "optimizer.param_groups[0]['lr'] /= 10"
    cluster.run(f"fresh(); train(range(3)); {lower}; train(range(3, 6))")
    expected = each(cluster, "everything()")
    told = fail(cluster, f"fresh(); train(range(3)); rank or typo; {lower}; train(range(3, 6))")
    copy_as_advised(cluster, told["suspect-state"])
    cluster.run("train(range(3, 6))")
    assert each(cluster, "everything()") == expected


def test_accumulated_gradients_are_not_dropped_without_a_word(cluster):
    cluster.run(
        "def accumulate(batches):\n"
        "    for batch in batches:\n"
        "        loss(model, batch).backward()\n"
        "        if batch % 4 == 3: optimizer.step(); optimizer.zero_grad()\n"
        "fresh(); accumulate(range(12))"
    )
    expected = each(cluster, "everything()")
    assert "from its first batch" in fail(cluster, "fresh(); accumulate(range(6)); typo")["repaired"]
    cluster.run("accumulate(range(4, 12))")
    assert each(cluster, "everything()") == expected


@pytest.mark.parametrize(("place", "advice", "next_step"), [(0, "so repeat it", 2), (1, "do not repeat it", 3)])
def test_with_two_optimizers_the_notice_says_whether_to_repeat_the_step(cluster, place, advice, next_step):
    cluster.run(
        "def split():\n"
        "    global model, optimizer, halves\n"
        "    model, optimizer = DDP(net()), None\n"
        "    halves = [torch.optim.Adam(model.module[n].parameters()) for n in (0, 2)]\n"
        "def train_halves(steps, failing=None):\n"
        "    for step in steps:\n"
        "        model.zero_grad(); loss(model, step).backward()\n"
        "        for place in (0, 1): assert (rank, step, place) != failing; halves[place].step()\n"
        "split(); train_halves(range(5))"
    )
    expected = each(cluster, "numbers(model)")
    assert advice in fail(cluster, f"split(); train_halves(range(5), (1, 2, {place}))")["repaired"]
    cluster.run(f"train_halves(range({next_step}, 5)); del halves")
    assert each(cluster, "numbers(model)") == expected


def test_an_optimizer_that_calls_its_bases_step_is_repaired_by_one_step(cluster):
    cluster.run(
        "class Shrinking(torch.optim.SGD):\n"
        "    def step(self):\n"
        "        super().step()\n"
        "        with torch.no_grad(): self.param_groups[0]['params'][0].mul_(0.99)\n"
        "def derived():\n"
        "    global optimizer\n"
        "    fresh(); optimizer = Shrinking(model.parameters(), 0.02, momentum=0.8)\n"
        "derived(); train(range(8))"
    )
    expected = each(cluster, "everything()")
    assert "after 5 steps" in fail(cluster, "derived(); train(range(8), failing=(1, 5))")["repaired"]
    cluster.run("train(range(5, 8))")
    assert each(cluster, "everything()") == expected


def test_an_optimizer_may_hold_a_lazy_layer_that_never_runs(cluster):
    build = "fresh(); optimizer.add_param_group({'params': nn.LazyLinear(2).parameters()})"
    cluster.run(f"{build}; train(range(6))")
    expected = each(cluster, "everything()")
    assert fail(cluster, f"{build}; train(range(6), failing=(1, 3))").keys() == {"repaired"}
    cluster.run("train(range(3, 6))")
    assert each(cluster, "everything()") == expected


def test_a_loop_goes_on_after_a_step_whose_error_it_has_caught(cluster):
    cluster.run("fresh(); train(range(6))")
    expected = each(cluster, "everything()")
    caught = "with contextlib.suppress(ZeroDivisionError): optimizer.step(lambda: 1 / 0)"
    cluster.run(f"fresh(); train(range(4))\n{caught}\ntrain(range(4, 6))")
    assert each(cluster, "everything()") == expected


def test_a_model_that_is_reduced_by_hand_is_repaired_as_ddp_is(cluster):
    cluster.run(
        """
def by_hand():
    fresh(lambda module: module)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
by_hand(); train(range(9)); expected = everything(); by_hand()
"""
    )
    assert fail(cluster, "train(range(9), failing=(0, 4))").keys() == {"repaired"}
    assert each(cluster, "train(range(4, 9)) or everything() == expected") == [True, True]


def test_a_pipeline_schedule_that_was_cut_is_named_and_works_once_made_again(cluster):
    make = "schedule = ScheduleGPipe(PipelineStage(part, rank, 2, device), 2, loss_fn=checked)"
    step = "schedule.step(target=torch.ones(4, 3)) if rank else schedule.step(torch.ones(4, 3))"
    cluster.run(
        "from torch.distributed.pipelining import PipelineStage, ScheduleGPipe\npart, divisor = nn.Linear(3, 3), 1\n"
        f"def checked(output, target): return (output - target).sum() * (1 / divisor)\n{make}\n{step}"
    )
    assert "pipeline schedule" in fail(cluster, f"divisor = 0\n{step}")["suspect-state"]
    cluster.run(f"divisor = 1; part.zero_grad()\n{make}\n{step}\nassert part.bias.grad.any()\ndel schedule, part")


def test_a_rank_whose_repair_failed_stays_marked_and_is_no_source(cluster):
    cluster.run(
        "fresh(); train(range(2))\nimport nbddp.rank.models.trainings as t\ntake = t.Training.take\nt.Training.take = None"
    )
    try:
        fail(cluster, "train(range(2, 9), failing=(1, 4))")
    finally:
        cluster.run("t.Training.take = take")
    cluster.run("kept = everything()")
    assert "rank 0 took" in fail(cluster, "dist.barrier(); tpyo")["repaired"]
    assert alike(cluster, "everything()") and each(cluster, "everything() == kept")[1]


def test_thousands_of_tensors_go_in_place_in_a_few_broadcasts(cluster):
    cluster.run(
        """
model = nn.ParameterList(torch.full((3,), float(rank + i)) for i in range(5000))
del optimizer
addresses = [p.data_ptr() for p in model]
from unittest import mock
(patch := mock.patch.object(dist, "broadcast", wraps=dist.broadcast)).start()
"""
    )
    cluster.copy("model", source=1, ranks=0)
    cluster.run("broadcasts = dist.broadcast.call_count; patch.stop()")
    assert cluster.gather("broadcasts") == [1, 1]
    cluster.run("assert [(p.data_ptr(), p[0].item()) for p in model] == [(a, 1 + i) for i, a in enumerate(addresses)]")
