"""The package as users get it, away from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT, require


def build_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", tmp_path, ROOT], check=True)
    return next(tmp_path.glob("*.whl"))


def git_url():
    require(shutil.which("git") and (ROOT / ".git").exists(), "needs a git checkout")
    return f"git+{ROOT.resolve().as_uri()}"


def install(source, target):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([*pip, source], check=True)
    assert (target / "nbddp/py.typed").exists()
    return target


def test_an_install_from_git_has_the_command(tmp_path):
    target = install(git_url(), tmp_path / "site-packages")
    env = os.environ | {"PYTHONPATH": str(target)}
    assert "export" in subprocess.check_output([target / "bin/nbddp", "--help"], env=env, text=True)


def test_an_installed_wheel_runs_the_quick_start(tmp_path):
    target = install(build_wheel(tmp_path), tmp_path / "site-packages")

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env, text=True)

    where = "import nbddp\nwith nbddp.Cluster(1) as c: print(c.call(lambda: nbddp.__file__)[0])"
    assert Path(python("-c", where).strip()).is_relative_to(target)
    assert "Held-out accuracy" in python(ROOT / "scripts/demo.py", ROOT / "notebooks/01-quick-start.ipynb", "out.html")
    assert "data:image/png" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("stack", sorted((ROOT / "tests/stacks").glob("*.txt")), ids=lambda path: path.stem)
def test_beside_a_hosted_kernel_only_ipyparallel_is_raised(stack):
    pins = dict(line.split("==") for line in stack.read_text().splitlines() if not line.startswith("#"))
    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs, seen = list(map(Requirement, own)), set()
    for need in needs:  # and what those need that pip may have to install or raise
        if need.name not in seen and (need.name == "ipyparallel" or need.name not in {*pins, "torch"}):
            seen.add(need.name)
            more = map(Requirement, importlib.metadata.requires(need.name) or ())
            needs += [each for each in more if not each.marker or each.marker.evaluate({"extra": ""})]
    names = {need: canonicalize_name(need.name) for need in needs}
    assert {name for need, name in names.items() if name in pins and pins[name] not in need.specifier} <= {
        "ipyparallel"
    }
    assert [str(need) for need in needs if need.name == "torch"] == ["torch"]
