"""For nbmake: the tutorial that downloads a model skips where it cannot, but never in CI."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbclient
import pytest

collect_ignore = ["08-from-laptop-to-slurm.ipynb"]  # it submits jobs, so tests/hosts runs it on a Slurm of its own


def pytest_runtest_setup(item):
    if "fine-tuning" in item.path.name and not os.environ.get("CI"):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download("distilbert/distilgpt2", "config.json")
        except Exception as error:
            pytest.skip(f"needs to download distilbert/distilgpt2: {error}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A tutorial must not meet the user's own kept clusters, nor leave one behind if it fails, nor get a warning."""
    printed, take = [], nbclient.NotebookClient.output

    def take_and_note(client, outputs, message, *args, **kwargs):
        printed.append(message["content"].get("text", ""))
        return take(client, outputs, message, *args, **kwargs)

    with tempfile.TemporaryDirectory() as state, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", state)
        patch.setattr(nbclient.NotebookClient, "output", take_and_note)
        try:
            yield
            warnings = [text for text in printed if "Warning (" in text or "checks have failed" in text]
            assert bool(warnings) == ("from-one-gpu" in item.path.name), warnings
        finally:
            for record in Path(state).glob("nbddp/kept/*.json"):
                subprocess.run([sys.executable, "-m", "nbddp", "shutdown", record.stem], check=True)
