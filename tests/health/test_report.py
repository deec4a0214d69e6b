import json

import pytest

from nbddp.errors import UsageError
from nbddp.health.advice import for_only_host
from nbddp.health.findings import Device, Findings, Link, LinkSpeed, Seat
from nbddp.health.report import Report
from support import ROOT

FIXTURE = ROOT / "tests/fixtures/check-format-1.json"
SPEED = LinkSpeed(2e10, 1.5e10, 2e-5, 3e-5)


def report_of(*results, notes=()):
    findings = Findings(notes=list(notes))
    for result in results:
        findings.add(result)
    return Report.of(findings)


def device(host, verdict="ok", evidence="", place=0, **facts):
    return Device(Seat(host, place), f"cuda:{place}", place, verdict=verdict, evidence=evidence, **facts)


def link(one, other, verdict="ok"):
    return Link((Seat(one, 0), Seat(other, 0)), (0, 1), SPEED if verdict == "ok" else None, verdict=verdict)


def example():
    facts = {"model": "A100", "forward_flop_per_s": 2.5e14, "errors": {"float32": 3e-7}, "memory_tested_bytes": 2**36}
    return report_of(
        device("gpu-66", evidence="passed ddp", uuid="GPU-a", counters={"ecc_corrected": 2}, **facts),
        device("gpu-66", "wrong_result", "off by 1e-3", place=1, uuid="GPU-b"),
        device("gpu-67", evidence="passed ddp", uuid="GPU-c", **facts),
        Device(Seat("gpu-68"), evidence="Slurm has it as drained"),
        link("gpu-66", "gpu-67"),
        notes=["A note."],
    )


def test_format_1_is_written_and_read():
    assert json.loads(example().to_json()) == json.loads(FIXTURE.read_text())
    loaded = Report.load(FIXTURE)
    assert loaded.summary == "4 devices on 3 hosts: 2 ok, 1 wrong_result, 1 untested. 1 link: 1 ok."
    assert [(row.host, row["device"], row.verdict) for row in loaded.faults] == [("gpu-66", "cuda:1", "wrong_result")]
    assert "off by 1e-3 [GPU-b]" in str(loaded) and str(loaded).endswith("--exclude gpu-66")


@pytest.mark.parametrize(
    ("text", "advice"), [('{"version": 2}', "Upgrade"), ("[1", "not a report"), ("[]", "not a report")]
)
def test_other_files_are_refused(tmp_path, text, advice):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UsageError, match=advice):
        Report.load(tmp_path / "file")


def test_no_report_overwrites_another(tmp_path):
    for _ in range(3):
        example().save_in(tmp_path)
    assert len(list(tmp_path.glob("check-*.json"))) == 3


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [(["ok"], 0), (["ok", "slow"], 1), (["untested", "no_answer"], 1), (["ok", "untested"], 2), ([], 2)],
)
def test_exit_codes(verdicts, code):
    assert report_of(*(device(f"h{n}", verdict) for n, verdict in enumerate(verdicts))).exit_code == code


def test_one_failure_stands_however_often_the_device_passes():
    assert report_of(device("a"), device("a", "wrong_result"), device("a")).devices[0].verdict == "wrong_result"


def test_the_exclude_list_has_bad_hosts_and_as_few_ends_of_bad_links_as_will_do():
    devices = [device(f"gpu-{n}", "slow" if n in (66, 67) else "untested" if n == 60 else "ok") for n in range(60, 70)]
    cuts = [link(f"gpu-{one}", f"gpu-{other}", "no_answer") for one, other in [(61, 62), (62, 63), (66, 69)]]
    assert str(report_of(*devices, *cuts)).endswith("--exclude 'gpu-[62,66-67]'")


@pytest.mark.parametrize(
    ("verdicts", "bad_link", "ending"),
    [
        (["ok", "slow", "ok"], False, "--gpus 4,7 --nprocs 2"),
        (["ok", "ok", "ok"], True, "--gpus 4,7 --nprocs 2"),
        (["untested", "wrong_result", "ok"], False, "nbddp check --gpus 4,7"),
        (["slow", "no_answer", "slow"], False, "--device cpu"),
    ],
)
def test_the_only_host_is_told_which_gpus_to_use(verdicts, bad_link, ending):
    findings = Findings()
    for place, verdict in enumerate(verdicts):
        findings.add(device("a", verdict, place=place))
    findings.add(Link((Seat("a", 0), Seat("a", 1)), verdict="no_answer" if bad_link else "ok"))
    assert for_only_host(findings, (4, 5, 7)).endswith(ending)


def test_a_large_report_lists_only_what_is_wrong():
    devices = [device(f"n{n}", "slow" if n == 500 else "ok") for n in range(1000)]
    report = report_of(*devices, *(link(f"n{n}", f"n{n + 1}", "slow" if n == 900 else "ok") for n in range(0, 1000, 2)))
    assert len(str(report).splitlines()) < 12 and "n500" in str(report)
    heat_map = report._repr_html_().partition("for the worst 16 of 1,000")[2]
    assert "<th>n901</th>" in heat_map


def test_devices_that_never_started_for_one_reason_share_a_row():
    report = report_of(*(Device(Seat(f"n{n}", place), evidence="refused") for n in range(100) for place in range(8)))
    assert [line.split() for line in str(report).splitlines()[3:]] == [["n[0-9,10-99]", "#0-7", "untested", "refused"]]


def test_what_a_device_says_stays_text():
    hostile = '"><script>alert(1)</script>\x1b[2J\n'
    report = report_of(
        device(hostile, "device_error", hostile, model=hostile), link(hostile, "b", "slow"), notes=[hostile]
    )
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report)
