"""What the user may choose about a check, apart from where its ranks run."""

import os
from dataclasses import dataclass

from nbddp.errors import UsageError
from nbddp.wording import parse_seconds

TEST_KINDS = ("simple_forward", "ddp")
MOST_PARALLEL_TESTS = 128


@dataclass(frozen=True)
class Settings:
    """A check's validated options: which tests it runs, for how long, and how many jobs at once."""

    test_kind: str
    duration_s: float
    job_timeout_s: float
    parallel_tests: int

    @classmethod
    def checked(
        cls, test_kind: str, duration: float | str, job_timeout: float | str, parallel_tests: int
    ) -> "Settings":
        kind = str(test_kind).lower().replace("-", "_")
        if kind not in TEST_KINDS:
            raise UsageError(f"--test-kind {test_kind}: expected simple_forward, or ddp, which includes it.")
        if not (hasattr(parallel_tests, "__index__") and 1 <= parallel_tests <= MOST_PARALLEL_TESTS):
            raise UsageError(
                f"--parallel-tests {parallel_tests}: expected a whole number from 1 to {MOST_PARALLEL_TESTS}. "
                "To test more nodes than that covers, name them with --nodelist."
            )
        if (job_timeout_s := parse_seconds(job_timeout, "--job-timeout")) == 0:
            raise UsageError("--job-timeout 0 leaves no time for a test. Try --job-timeout 150")
        return cls(kind, parse_seconds(duration, "--duration"), job_timeout_s, int(parallel_tests))

    @property
    def tests_links(self) -> bool:
        return self.test_kind == "ddp"


def prepare_folder(folder: str | os.PathLike[str]) -> str:
    """Before the check, so that an hour's burn-in does not end with nowhere to put its report."""
    path = os.path.abspath(os.path.expanduser(folder))
    try:
        os.makedirs(path, exist_ok=True)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--output-folder {folder}: {getattr(error, 'strerror', error)}. Name another folder."
        ) from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise UsageError(f"--output-folder {folder}: you may not write there. Name another folder.")
    return path
