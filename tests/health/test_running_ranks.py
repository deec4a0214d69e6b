import json

import pytest

from support import ROOT, Kernel

TRAINING = """%%ddp
import gc, random, numpy, psutil, faults
model = nbddp.parallelize(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()

def state():
    tensors = torch.get_rng_state(), model.module.weight, model.module.weight.grad
    modes = torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()
    return hash((str([t.tolist() for t in tensors]), random.getstate(), numpy.random.get_state()[1].tobytes(), modes))

def listening():
    process = psutil.Process()
    return sum(c.status == "LISTEN" for c in (getattr(process, "net_connections", None) or process.connections)())

step()
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("check")) as kernel:
        kernel.ok(f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n%ddp_init -n 3 --device cpu --threads 1")
        kernel.ok(TRAINING)
        yield kernel


@pytest.fixture
def ranks(started):
    yield started
    started.ok("%ddp import faults; faults.remove()")


def check(kernel, options=""):
    assert "could not interrupt" not in kernel.ok(f"report = %ddp_check {options}").text
    return kernel.value("report.devices"), kernel.value("report.links")


def verdicts(rows):
    return [row["verdict"] for row in rows]


def test_healthy_ranks_pass_and_keep_their_state(ranks):
    ranks.ok("%ddp torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)")
    before = ranks.gather("state(), listening()")
    cell = ranks.ok("%ddp_check --output_folder 'my reports'")
    assert ranks.gather("state(), listening()") == before
    assert "3 devices on 1 host: 3 ok. 3 links: 3 ok." in cell.shown and "--exclude" not in cell.shown
    assert "Links: all_reduce" in cell.displays[-1]["text/html"]
    (saved,) = (ranks.folder / "my reports").iterdir()
    report = json.loads(saved.read_text())
    assert [(row["device"], row["rank"]) for row in report["devices"]] == [("cpu", 0), ("cpu", 1), ("cpu", 2)]
    for row in report["devices"]:
        assert (
            row["errors"]["float64"] < row["errors"]["float32"] < row["errors"]["float16"] < row["errors"]["bfloat16"]
        )
        assert row["forward_flop_per_s"] > 0 and row["memory_tested_bytes"] == 32 << 20
    assert [row["ranks"] for row in report["links"]] == [[0, 1], [0, 2], [1, 2]]
    assert all(row["broadcast_bytes_per_s"] > 0 < row["all_reduce_latency_s"] for row in report["links"])
    ranks.ok(
        "%%ddp\ntorch.set_grad_enabled(True); torch.set_default_dtype(torch.float32)\nstep(); nbddp.check_replicas(model)"
    )


@pytest.mark.parametrize(
    ("fault", "options", "verdict", "evidence"),
    [
        (
            "slightly_off",
            "",
            "wrong_result",
            "a float32 matrix product that must be exact had 1 of 16,384 values wrong",
        ),
        ("stuck_low_bit", "--test-kind simple_forward", "wrong_result", "must be exact"),
        ("nan_when_timed", "--test-kind simple_forward", "wrong_result", "under load"),
        ("raises", "--test-kind simple_forward", "device_error", "uncorrectable ECC error"),
        ("slow", "--test-kind simple_forward", "slow", "in 4 measurements"),
        (
            "hangs",
            "--test-kind simple_forward --job-timeout 6",
            "no_answer",
            "no answer in 6 s, while checking forward",
        ),
    ],
)
def test_the_faulty_device_is_named_and_no_other(ranks, fault, options, verdict, evidence):
    ranks.ok(f"%ddp --ranks 1 faults.install({{1: {fault!r}}})")
    devices, links = check(ranks, options)
    assert verdicts(devices) == ["ok", verdict, "ok"]
    assert evidence in devices[1]["evidence"]
    assert [(row["ranks"], row["verdict"]) for row in links] == [([0, 2], "ok")] * (not options)
    ranks.ok("%ddp faults.remove(); step(); nbddp.check_replicas(model)")


def test_the_users_hooks_and_modes_accuse_nobody_and_stay(ranks):
    ranks.ok("""%%ddp
import contextlib, warnings
from torch.nn.modules import module
from torch.utils._python_dispatch import TorchDispatchMode
def fail(*_, **__): raise ValueError("mine")
class Functions(torch.overrides.TorchFunctionMode): __torch_function__ = fail
class Operators(TorchDispatchMode): __torch_dispatch__ = fail
stack = contextlib.ExitStack()
for kind in ("forward", "forward_pre", "full_backward", "parameter_registration", "module_registration"):
    stack.enter_context(getattr(module, f"register_module_{kind}_hook")(fail))
stack.enter_context(torch.autograd.graph.saved_tensors_hooks(fail, fail))
stack.enter_context(torch.device("meta"))
stack.enter_context(warnings.catch_warnings(action="error"))
stack.enter_context(Operators()); stack.enter_context(Functions());""")
    try:
        devices, links = check(ranks)
        assert "mine" in ranks.run("%ddp torch.ones(1)").traceback
    finally:
        ranks.ok("%ddp assert module._global_forward_hooks; stack.close()")
    assert verdicts(devices + links) == ["ok"] * 6


def test_a_link_that_goes_wrong_only_while_it_is_timed_is_named(ranks):
    ranks.ok("%ddp faults.garble_large_sums([0, 2])")
    devices, links = check(ranks)
    assert verdicts(devices) == ["ok"] * 3 and verdicts(links) == ["ok", "wrong_result", "ok"]
    assert "under load, all_reduce gave 1 wrong" in links[1]["evidence"]


def test_no_vote_is_taken_so_the_one_good_device_is_not_accused(ranks):
    ranks.ok("%ddp faults.install(dict.fromkeys((0, 2), 'slightly_off'))")
    assert verdicts(check(ranks)[0]) == ["wrong_result", "ok", "wrong_result"]


def test_a_bad_link_is_told_from_a_device_that_is_bad_on_every_link(ranks):
    ranks.ok("%ddp faults.garble_from([2], partners=[0])")
    devices, links = check(ranks)
    assert verdicts(devices) == ["ok"] * 3 and verdicts(links) == ["ok", "wrong_result", "ok"]
    assert "all_gather gave 1 wrong values" in links[1]["evidence"]
    ranks.ok("%ddp faults.garble_from([2], partners=[1])")
    devices, links = check(ranks)
    assert verdicts(devices) == ["ok", "ok", "wrong_result"] and [row["ranks"] for row in links] == [[0, 1]]


def test_a_burn_in_repeats_until_stop_and_says_what_it_had_found(ranks):
    ranks.ok("%ddp --ranks 0 faults.install({0: 'raises'})")
    cell = ranks.start("%ddp_check --duration 1h --output-folder stopped")
    ranks.until(lambda: "burn-in, pass" in cell.shown)
    ranks.stop()
    assert ranks.finish(cell).error == "KeyboardInterrupt"
    assert "2 ok, 1 device_error" in cell.traceback and "--exclude" not in cell.traceback
    (saved,) = (ranks.folder / "stopped").iterdir()
    assert verdicts(json.loads(saved.read_text())["devices"]) == ["device_error", "ok", "ok"]
    ranks.ok("%ddp faults.remove(); step(); nbddp.check_replicas(model)")


def test_in_auto_mode_the_report_stays_in_the_notebook(ranks):
    ranks.ok("%ddp_auto on")
    cell = ranks.ok("found = %ddp_check --test-kind simple-forward --json")
    shown = ranks.ok("%ddp_check --test-kind simple-forward").shown
    ranks.ok("%ddp_auto off")
    assert shown.count("3 ok") == 1
    assert json.loads(cell.text)["devices"] == ranks.value("found.devices")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--duration soon", "10m"),
        ("--test-kind all", "simple_forward"),
        ("--output-folder /dev/null/x", "another folder"),
    ],
)
def test_bad_options_are_refused(started, line, advice):
    assert advice in started.run(f"%ddp_check {line}").traceback


def test_a_rank_that_crashes_is_named_and_replaced(ranks):
    ranks.ok("%ddp --ranks 2 faults.install({2: 'crashes'})")
    devices, links = check(ranks)
    assert verdicts(devices) == ["ok", "ok", "device_error"] and verdicts(links) == ["ok"]
    assert "SIGKILL" in devices[2]["evidence"]
    assert ranks.gather("nbddp.all_gather('model' in globals()).tolist()") == [[True, True, False]] * 3
