"""For nbmake: the tutorial that downloads a model skips where it cannot, but never in CI."""

import os

import pytest

collect_ignore = ["08-from-laptop-to-slurm.ipynb"]  # it submits jobs, so tests/hosts runs it on a Slurm of its own


def pytest_runtest_setup(item):
    if "fine-tuning" in item.path.name and not os.environ.get("CI"):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download("distilbert/distilgpt2", "config.json")
        except Exception as error:
            pytest.skip(f"needs to download distilbert/distilgpt2: {error}")
