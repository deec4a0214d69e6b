import psutil
import pytest
from hypothesis import settings

import nbddp
from keeping import kept  # noqa: F401  (a fixture)
from support import Kernel, wait_until
from testbed import testbed  # noqa: F401  (a fixture)

pytest.register_assert_rewrite("stories")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def _descendants():
    return {p for p in psutil.Process().children(recursive=True) if _is_alive(p)}


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """For supervisors' logs and the records of kept clusters."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True, scope="module")
def no_process_left_by_module():
    yield
    wait_until(lambda: not _descendants(), timeout_s=5, what=f"the end of {_descendants()}")


@pytest.fixture(autouse=True)
def no_process_left_by_test():
    """A test may add to a cluster that its module shares, by replacing a rank, but leaves nothing else."""
    before = set(psutil.Process().children())
    yield
    wait_until(
        lambda: set(filter(_is_alive, psutil.Process().children())) <= before, timeout_s=5, what="no process left"
    )


@pytest.fixture(scope="module")
def pair():
    with nbddp.Cluster(2, device="cpu") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def trio():
    with nbddp.Cluster(3, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def kernel(tmp_path):
    """A real Jupyter kernel with the extension loaded."""
    with Kernel(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """A real Jupyter kernel with two ranks, shared by a module's tests."""
    with Kernel(tmp_path_factory.mktemp("notebook")) as started:
        started.ok("%ddp_init --nprocs 2 --device cpu")
        yield started
