"""Which stacks count as nbddp's own bookkeeping, in which Stop must not land."""

import sysconfig
from pathlib import Path
from types import SimpleNamespace

from nbddp import rank
from nbddp.launch.local.children import Children
from nbddp.rank import patches, safe_points
from nbddp.rank.boundary import StepBoundary
from nbddp.rank.worker import Worker

LIBRARY = str(Path(sysconfig.get_path("purelib"), "library.py"))
RANK_FILES = sorted(Path(rank.__path__[0]).rglob("*.py"))


def stack(*codes):
    """Outermost first."""
    frame = None
    for code in codes:
        frame = SimpleNamespace(f_code=code, f_back=frame)
    return frame


def code_in(file):
    return compile("", str(file), "exec")


def test_all_of_a_ranks_code_is_bookkeeping_but_for_the_patches():
    for file in RANK_FILES:
        is_patch = file.is_relative_to(patches.__path__[0])
        assert safe_points.is_bookkeeping(stack(code_in(file), code_in(LIBRARY))) != is_patch, file


def test_stop_may_land_below_a_marked_function_but_not_in_it():
    marked = Worker._run_user_work.__code__
    assert not safe_points.is_bookkeeping(stack(marked, code_in(LIBRARY)))
    assert not safe_points.is_bookkeeping(stack(marked.replace(co_code=code_in("").co_code), code_in(LIBRARY)))
    assert safe_points.is_bookkeeping(stack(marked))


def test_a_function_is_not_marked_by_sharing_a_marked_ones_name():
    namesake = Worker._run_own_work.__code__.replace(co_name="_run_user_work")
    assert safe_points.is_bookkeeping(stack(namesake, code_in(LIBRARY)))


def test_stop_may_land_in_an_optimizers_closure_but_not_in_the_hook_that_wraps_it():
    hook = StepBoundary._before_step.__code__
    (wrapper,) = (constant for constant in hook.co_consts if isinstance(constant, type(hook)))
    assert not safe_points.is_bookkeeping(stack(wrapper, code_in(LIBRARY)))
    assert safe_points.is_bookkeeping(stack(hook, code_in(LIBRARY)))


def test_a_crash_report_ends_at_any_file_of_a_ranks_code(tmp_path):
    for file in RANK_FILES:
        lines = ["Fatal Python error", '  File "mine.py", line 1 in f', f'  File "{file}", line 1 in g']
        (tmp_path / "rank.stack").write_text("\n".join(lines))
        report = Children._crash_site(SimpleNamespace(_folder=tmp_path), "rank")
        assert report.splitlines()[1:] == lines[1:2], file
