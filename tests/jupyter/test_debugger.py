import sys

import pytest

TO_NEXT_LINE = ["n"] * (sys.version_info >= (3, 13))  # there pdb stops on the breakpoint's own line


def test_input_asks_once_and_answers_every_rank_that_asked(notebook):
    cell = notebook.start(
        "%%ddp\nimport getpass, time\ntime.sleep(rank / 2)\nanswers = input('a? '), input('a? '), rank and getpass.getpass()"
    )
    assert [notebook.answer(text) for text in ("x", "y", "z")] == ["a? ", "a? ", "Password: "]
    assert notebook.finish(cell).error is None
    assert notebook.gather("answers") == [("x", "y", 0), ("x", "y", "z")]


def test_input_with_nobody_to_answer_is_an_error_not_a_hang(notebook):
    reply = notebook.reply(notebook.client.execute("%ddp input()", allow_stdin=False, stop_on_error=False))
    assert "EOFError" in reply["evalue"]


def test_a_breakpoint_on_one_rank_while_the_other_waits(notebook):
    cell = notebook.start("%%ddp --show 0\nx = 41\nif rank: breakpoint()\ndist.barrier()\ny = x")
    assert [notebook.answer(command) for command in ("p x + rank", "x = 7", "c")] == ["[1] (Pdb) "] * 3
    assert notebook.finish(cell).error is None
    assert "[1] 42" in cell.lines
    assert notebook.gather("y") == [41, 7]


def test_breakpoints_on_all_ranks_take_turns(notebook):
    cell = notebook.start("%%ddp\ndef f():\n    breakpoint()\n    dist.barrier()\n    return 1\nf();")
    for command in TO_NEXT_LINE:
        notebook.answer(command)
    first = notebook.answer("n")  # into the barrier, so the other rank must get its turn
    second = notebook.answer("c")
    assert {first, second} == {"[0] (Pdb) ", "[1] (Pdb) "}
    assert notebook.answer("c") == first
    assert notebook.finish(cell).error is None


def test_quit_and_stop_end_every_debugger(notebook):
    for end in (lambda: notebook.client.input("q"), notebook.stop):
        cell = notebook.start("%%ddp\nbreakpoint()\ndist.barrier()")
        notebook.prompt()
        end()
        assert notebook.finish(cell).error == "KeyboardInterrupt", cell.traceback
        notebook.ok("%ddp dist.barrier()")


def test_stop_at_an_input_prompt(notebook):
    cell = notebook.start("%ddp input()")
    notebook.prompt()
    notebook.stop()
    assert notebook.finish(cell).error == "KeyboardInterrupt"


def test_a_post_mortem_sees_the_failed_functions_variables(notebook):
    notebook.run("%%ddp\ndef f(secret):\n    return 1 / (1 - rank)\nf(rank * 99)\ndist.barrier()")
    notebook.ok("%ddp unrelated = 1")
    for line in ("%ddp_debug", "%ddp_debug --rank 1"):
        cell = notebook.start(line)
        assert [notebook.answer(command) for command in ("p secret", "where", "q")] == ["[1] (Pdb) "] * 3
        assert notebook.finish(cell).error is None
        assert "[1] 99" in cell.lines and "nbddp" not in cell.text
    assert "no error to debug" in notebook.run("%ddp_debug --rank 0").traceback


def test_next_steps_through_the_top_level_of_a_cell(notebook):
    cell = notebook.start("%%ddp --ranks 0\nx = 0\nbreakpoint()\nx = 10\nx = 20\nx = 30")
    for command in ("n", "n", "p x", "c"):
        notebook.answer(command)
    assert "[0] 10" in notebook.finish(cell).lines and "[0] -> x = 20" in cell.lines


@pytest.mark.parametrize("mode", ["on", "off"])
def test_debug_and_pdb_on_open_the_rank_that_raised(notebook, mode):
    failing = "%%ddp\ndef f(secret):\n    return 1 / (1 - rank)\nf(rank * 99)"
    notebook.ok(f"%ddp_auto {mode}")
    try:
        notebook.run(failing)
        for before, code in [("%pdb off", "%debug"), ("%pdb on", failing)]:
            notebook.ok(before)
            cell = notebook.start(code)
            assert [notebook.answer(command) for command in ("p secret", "q")] == ["[1] (Pdb) "] * 2
            assert "[1] 99" in notebook.finish(cell).lines
        assert cell.error == "RankError" and notebook.run("%ddp_push nothing").error == "UsageError"
        cell = notebook.start("%%local\n1 / 0")
        assert notebook.answer("q") == "ipdb> " and notebook.finish(cell).error == "ZeroDivisionError"
    finally:
        notebook.ok("%pdb off\n%ddp_auto off")


@pytest.mark.parametrize("stop", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_where_lists_the_users_frames_alone(notebook, stop):
    cell = notebook.start(
        f"%%ddp --ranks 0\nclass Net(torch.nn.Module):\n    def forward(self):\n        {stop}\n        pass\nNet()()"
    )
    for command in ("where", "c"):
        notebook.answer(command)
    text = notebook.finish(cell).text
    assert "<module>()" in text and "forward()" in text and "_call_impl" in text
    assert not any(word in text for word in ("nbddp", "IPython", "ipykernel", "<string>"))
