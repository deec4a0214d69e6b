"""What hosted notebooks have around the kernel."""

import sys

from support import Kernel, make_environment


def test_ranks_load_no_configuration_and_no_start_up_file_of_the_notebooks(tmp_path):
    config = make_environment(tmp_path / "image") / "etc/ipython"
    (config / "startup").mkdir(parents=True)
    (config / "startup/first.py").write_text("from_startup = 1")
    (tmp_path / "terminal.py").write_text("from_pythonstartup = 1")
    (tmp_path / "their_extension.py").write_text(
        "def load_ipython_extension(shell): shell.user_ns['from_extension'] = 1"
    )
    (config / "ipython_config.py").write_text(
        "c.InteractiveShellApp.extensions = ['their_extension']\nc.InteractiveShellApp.exec_lines = ['from_lines = 1']"
    )
    python = tmp_path / "image/bin/python"
    with Kernel(tmp_path, python=python, PYTHONSTARTUP=str(tmp_path / "terminal.py")) as kernel:
        kernel.ok("%ddp_init -n 1 --device cpu")
        loaded = "sorted(name for name in dir() if name.startswith('from_'))"
        assert kernel.value(loaded) == ["from_extension", "from_lines", "from_pythonstartup", "from_startup"]
        assert kernel.gather(loaded) == [[]]
        assert kernel.gather("__import__('sys').executable") == [str(python)] != [sys.executable]


def test_a_cell_that_is_sent_while_the_last_one_is_answered_still_runs(tmp_path):
    """By themselves, ipykernel 7.0 to 7.3 overlook such a request now and then."""
    with Kernel(tmp_path) as kernel:
        kernel.ok("count = 0")
        for _ in range(500):
            kernel.ok("count += 1")
        assert kernel.value("count") == 500
