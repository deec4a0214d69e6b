"""The package as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, require


def build_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", tmp_path, ROOT], check=True)
    return next(tmp_path.glob("*.whl"))


def git_url(_):
    require(shutil.which("git") and (ROOT / ".git").exists(), "needs a git checkout")
    return f"git+{ROOT.resolve().as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, git_url])
def test_an_installed_package_runs_the_quick_start(source, tmp_path):
    target = tmp_path / "site-packages"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([*install, source(tmp_path)], check=True)
    assert (target / "nbddp/py.typed").exists()

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=env, text=True)

    where = "import nbddp\nwith nbddp.Cluster(1) as c: print(c.call(lambda: nbddp.__file__)[0])"
    assert Path(python("-c", where).strip()).is_relative_to(target)
    assert "Held-out accuracy" in python(ROOT / "scripts/demo.py", ROOT / "notebooks/01-quick-start.ipynb", "out.html")
    assert "data:image/png" in (tmp_path / "out.html").read_text()
