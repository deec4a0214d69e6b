import pytest

from support import plain, wait_until


@pytest.fixture(scope="module")
def kernel(notebook):
    notebook.ok(
        "only_local = 1\n%ddp only_on_ranks = {'some key': 1}; model = nbddp.parallelize(torch.nn.Linear(2, 1))"
    )
    notebook.ok(
        "import nbddp.client.cluster as patience; patience._LOOKUP_S = 50  # a slow machine still gets its answer"
    )
    return notebook


@pytest.mark.parametrize(
    ("code", "completions"),
    [
        ("%%ddp\nonly_", ["only_on_ranks"]),
        ("%%ddp --ranks 0\nx = 1\nprint(model.module.wei", ["print(model.module.weight"]),
        ("%%ddp\nonly_on_ranks['some", ["only_on_ranks['some key"]),
        ("%%ddp\nimport itertoo", ["import itertools"]),
        ("#@title Train\n\n%%ddp\nonly_", ["only_on_ranks"]),
        ("%ddp print(only_", ["%ddp print(only_on_ranks"]),
        ("%ddp_pull only_", ["%ddp_pull only_on_ranks"]),
        ("only_", ["only_local"]),
    ],
)
def test_completion_answers_from_where_the_code_would_run(kernel, code, completions):
    assert [text.removesuffix("']") for text in kernel.complete(code)] == completions


def inspect(kernel, code):
    return plain(kernel.reply(kernel.client.inspect(code))["data"].get("text/plain", ""))


def test_inspection_and_question_marks(kernel):
    assert "{'some key': 1}" in inspect(kernel, "%%ddp\nonly_on_ranks")
    assert (inspect(kernel, "%%ddp\nonly_local"), "int" in inspect(kernel, "only_local")) == ("", True)
    assert "[0-1] String form: {'some key': 1}" in plain(kernel.ok("%%ddp\nonly_on_ranks?").text)


def test_in_auto_mode_too(kernel):
    kernel.ok("%ddp_auto on")
    assert kernel.complete("only_") == ["only_on_ranks"]
    assert kernel.complete("%%local\nonly_") == ["only_local"]
    assert "%ddp_status" in kernel.complete("%ddp_sta")
    assert "some key" in inspect(kernel, "only_on_ranks") and "some key" in kernel.ok("only_on_ranks?").text
    kernel.ok("%ddp_auto off")


def test_a_busy_rank_answers_and_one_that_cannot_is_not_waited_for(kernel):
    kernel.ok("%%ddp --background\nimport time\ntime.sleep(1000)")
    assert kernel.complete("%%ddp\nonly_") == ["only_on_ranks"]
    kernel.ok("%ddp_stop")
    kernel.ok("patience._LOOKUP_S = 1")
    kernel.ok("%%ddp --background\nimport re\nopen(f'held{rank}', 'w')\nre.match('(a+)+b', 'a' * 99)")
    wait_until(lambda: "only_on_ranks" not in kernel.complete("%%ddp\nonly_"))
    kernel.ok("patience._LOOKUP_S = 60\n%ddp_stop")


def test_a_name_error_suggests_the_push_or_the_pull(kernel):
    assert "%ddp_push only_local" in kernel.run("%ddp only_local").traceback
    assert "%ddp_pull only_on_ranks" in kernel.run("only_on_ranks").text
    assert "%ddp_p" not in kernel.run("%ddp nowhere").traceback + kernel.run("nowhere").text


def test_tab_offers_keyword_arguments(notebook):
    notebook.ok("%ddp layer = torch.nn.Linear(1, 1)")
    assert notebook.complete("%%ddp\ntorch.nn.Linear(in_f") == ["torch.nn.Linear(in_features="]
    assert notebook.complete("%%ddp\ntorch.nn.Linear(max(1, 2), # (\n  ')', bia") == ["  ')', bias="]
    assert "torch.zeros(3, requires_grad=" in notebook.complete("%%ddp\ntorch.zeros(3, requ")
    assert notebook.complete("%%ddp\nlayer(")[0] == "layer(input="
    assert not notebook.complete("%%ddp\ntorch.nn.Linear(bias=in_f") + notebook.complete(
        "%%ddp\ntorch.nn.Linear(bias=1, bia"
    )
