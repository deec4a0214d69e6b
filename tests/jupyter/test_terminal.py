import os
import sys

import pexpect
import psutil

from support import has_ended, wait_until


def test_terminal_ipython(tmp_path):
    env = os.environ | {"IPYTHONDIR": str(tmp_path)}
    with pexpect.spawn(
        sys.executable, ["-m", "IPython", "--simple-prompt", "--colors=nocolor"], 90, env=env, encoding="utf-8"
    ) as ipython:

        def enter(line, *expected):
            ipython.expect(r"In \[\d+\]: ")
            ipython.sendline(line)
            for text in expected:
                ipython.expect_exact(text)

        enter("%load_ext nbddp")
        enter("%ddp_init -n 2 --device cpu", "gloo")
        enter("%ddp_auto on")
        enter("nbddp.log(loss=rank); rank + 40", "[0] 40", "[1] 41", "loss: 0.5")
        enter("input('name' + '? ') * 2", "name? ")
        ipython.sendline("ab")
        ipython.expect_exact("[0-1] 'abab'")
        enter("print('be' + 'gun'); __import__('time').sleep(1000)", "begun")
        ipython.sendintr()
        ipython.expect_exact("keeps its variables")
        started = psutil.Process(ipython.pid).children(recursive=True)
        enter("exit")
        ipython.expect(pexpect.EOF)
    wait_until(lambda: all(map(has_ended, started)), timeout_s=5)
