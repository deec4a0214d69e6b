"""Machines that need a setting, and settings that come too late. Each message's advice is followed to the letter."""

import re

import pytest

import nbddp
from gpus import CLEAN, IS_SIMULATED, fails, needs_a_gpu, needs_the_simulation, needs_two_gpus, on_gpus
from support import ROOT, Kernel, stop_when

pytestmark = needs_a_gpu
SMALL_PROBE = """
from nbddp.health.probes import arithmetic, throughput
arithmetic._GPU_TILES = 2
throughput._sample = lambda window_s, rows, width, dtype, device, sample=throughput._sample: sample(window_s, 32, 32, dtype, device)
"""


@pytest.mark.parametrize(
    "name", ["NCCL_P2P_DISABLE", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "CUDA_VISIBLE_DEVICES"]
)
def test_a_late_setting_gets_a_line(cluster, name, capsys):
    cluster.run(
        f"old = os.environ.copy(); os.environ[{name!r}] = '7'; os.environ.pop({name!r}); os.environ.update(old)"
    )
    (line,) = filter(None, "".join(capsys.readouterr()).splitlines())
    assert f"`%env {name}=7`" in line and "%ddp_restart" in line


def test_following_the_advice_applies_the_setting(kernel):
    kernel.ok("%ddp_init --nprocs 2 --backend nccl")
    setting = "%%ddp\nimport os; os.environ['NCCL_DEBUG'] = 'INFO'; os.environ['MY_OWN'] = '1'"
    (advice,) = re.findall("`(%env .*)`", kernel.ok(setting).text)
    kernel.ok(advice)
    assert "NCCL_DEBUG comes too late" in kernel.ok("%ddp pass").text
    assert "NCCL INFO" in kernel.ok("%ddp_restart").text
    assert "too late" not in kernel.ok(setting).text


@needs_the_simulation
@needs_two_gpus
def test_a_start_that_hangs_in_nccl_names_the_settings_that_help(tmp_path):
    with Kernel(tmp_path, SIMULATED_BROKEN_LINK="01") as kernel:
        cell = kernel.start("%ddp_init --nprocs 2 --timeout 600")
        kernel.until(lambda: "NCCL_P2P_DISABLE=1" in str(cell.messages[-3:]))
        kernel.stop()
        kernel.finish(cell)
        cure, debug = dict.fromkeys(re.findall("`(%env .*?)`", str(cell.messages)))
        kernel.ok(debug)
        cell = kernel.run("%ddp_init --nprocs 2 --timeout 25")
        assert cell.error == "LaunchError" and cure in cell.traceback and debug in cell.traceback
        assert "NCCL INFO" in cell.text
        kernel.ok(f"{cure}\n%ddp_init --nprocs 2")
        kernel.ok(f"%ddp {CLEAN}")


@needs_the_simulation
def test_under_mig_there_is_a_rank_for_each_instance_that_cuda_sees_and_it_has_counters(monkeypatch):
    monkeypatch.setenv("SIMULATED_MIG", "1")
    with nbddp.Cluster() as cluster:
        cluster.run("from nbddp.health.probes.hardware import counters; found = counters(device)")
        (found,) = cluster.gather("found")
    assert found["ecc_uncorrected"] == found["throttled_by_heat"] == 0


@needs_the_simulation
@needs_two_gpus
def test_the_check_blames_a_link_on_which_nccl_hangs_and_not_its_ends(monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_MB", "512")
    monkeypatch.setattr("nbddp.health.links.PAIR_TIMEOUT_S", 8)
    with on_gpus(2, "nccl") as cluster:
        cluster.run(SMALL_PROBE + "os.environ['SIMULATED_BROKEN_LINK'] = '01'")
        report = nbddp.check(cluster)
        assert {row.verdict for row in report.devices} <= {"ok", "slow"}, report
        assert [(row.verdict, "did not connect" in row.evidence) for row in report.links] == [("no_answer", True)]
        cluster.run(CLEAN)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_running_ranks_pass_the_check_and_train_on(backend, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_MB", "1024")
    with on_gpus(2, backend) as cluster:
        cluster.run(SMALL_PROBE * IS_SIMULATED + "build(); train(2)")
        report = nbddp.check(cluster)
        assert {row.verdict for row in [*report.devices, *report.links]} <= {"ok", "slow"}, (
            report
        )  # others may share it
        assert all(row.uuid and row.counters for row in report.devices)
        cluster.run("train(4); nbddp.check_replicas(model)")


@needs_the_simulation
def test_the_check_names_gpus_that_are_wrong_in_one_bit_or_under_load_and_those_to_use(monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_MB", "256")
    with nbddp.Cluster(gpus=[1, 2, 3]) as cluster:
        cluster.run(SMALL_PROBE + "import faults; faults.install({0: 'stuck_low_bit', 2: 'nan_when_timed'})")
        report = nbddp.check(cluster, test_kind="simple_forward")
        assert [row.verdict for row in report.devices] == ["wrong_result", "ok", "wrong_result"], report
        assert "under load" in report.devices[2].evidence and not report.exclude
        assert str(report).endswith("--gpus 2 --nprocs 1")
        cluster.restart(gpus="2", nprocs=1)
        assert cluster.gather("torch.cuda.get_device_properties(0).uuid.__str__()")[0] in report.devices[1].uuid


@needs_the_simulation
def test_the_check_names_a_gpu_that_is_missing(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"exec(open({str(ROOT / 'tests/simulated_gpu/sitecustomize.py')!r}).read())\n"
        f"import os\nif 'local.keeper' in str(sys.orig_argv): os.register_at_fork(after_in_child=lambda: exec({SMALL_PROBE!r}, {{}}))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("SIMULATED_GPU_MB", "256")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    report = nbddp.check(gpu_per_node=2)
    assert [(row.verdict, bool(row.uuid)) for row in report.devices] == [("ok", True), ("device_error", False)], report
    assert report.exit_code == 1 and str(report).endswith("--gpus 0 --nprocs 1")
    assert [row.verdict for row in nbddp.check(gpus="0,1").devices] == ["untested", "device_error"]


def test_a_barrier_knows_its_gpu_and_does_not_warn(cluster, capsys):
    cluster.run("dist.barrier(); own = dist.new_group([1]); rank and dist.barrier(own);")
    assert "".join(capsys.readouterr()) == ""


def test_a_scripts_timeout_raises_and_prints_no_stack(cluster, capsys):
    cluster.run("import datetime; dist.init_process_group('nccl', timeout=datetime.timedelta(seconds=1))")
    error = fails(cluster, "time.sleep(6 * rank); dist.barrier()", ranks=[0], match="waited 1 s for rank 1, in barrier")
    assert "longer timeout=" in str(error) and "Watchdog" not in "".join(capsys.readouterr())
    cluster.run("dist.destroy_process_group(); time.sleep(2 * rank); dist.barrier()")


def test_a_group_that_was_formed_again_finishes_its_work_when_it_is_destroyed(cluster):
    cluster.run("other = dist.new_group()")
    fails(cluster, "dist.barrier(other); rank and fail(); dist.barrier(other)")
    cluster.run(
        """
dist.barrier(other); time.sleep(rank / 2)
work = dist.all_reduce(total := one * 1, group=other, async_op=True); dist.destroy_process_group(other)
"""
    )
    cluster.run("torch.cuda.synchronize(); assert total == 2")


def test_stop_reaches_a_backward_hook_on_autograds_thread(cluster, tmp_path):
    hook = f"def spin():\n    pathlib.Path('{tmp_path}/flag').touch()\n    while True: time.sleep(0.01)"
    with stop_when((tmp_path / "flag").exists), pytest.raises(KeyboardInterrupt, match="while True"):
        cluster.run(f"{hook}\nbuild(); train(9, {{(1, 3): 'in backward'}}, spin)")
    cluster.run("train(5); nbddp.check_replicas(model)")


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])  # the second keeps the GIL
def test_a_rank_that_is_stuck_in_a_backward_hook_shows_that_line(kernel, library):
    kernel.ok("%ddp_init --nprocs 1")
    cell = kernel.start(
        f"""%%ddp
import ctypes, pathlib
lock = ctypes.create_string_buffer(64)
def hook(_):
    pathlib.Path("flag").touch()
    for _ in "ab": ctypes.{library}(None).pthread_mutex_lock(lock)
(x := torch.ones(1, device=device, requires_grad=True) * 2).register_hook(hook); x.backward()"""
    )
    kernel.until((kernel.folder / "flag").exists)
    kernel.stop()
    kernel.until(lambda: "Press Stop again" in str(cell.messages[-3:]))
    kernel.stop()
    assert "line 6" in kernel.finish(cell).traceback
