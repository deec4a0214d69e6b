"""The package as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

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
