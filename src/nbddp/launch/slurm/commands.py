"""Running Slurm's commands."""

import os
import subprocess
from collections.abc import Mapping

from nbddp.errors import LaunchError

DEADLINE_S = 60.0


def run(*words: str, stdin: str = "", env: Mapping[str, str] | None = None, timeout_s: float = DEADLINE_S) -> str:
    """What the command printed. Raises ``LaunchError`` with Slurm's own words."""
    if env is None:  # a user's habits, such as SQUEUE_PARTITION, would hide jobs or change formats
        env = {
            n: v for n, v in os.environ.items() if not n.startswith(("SQUEUE_", "SCANCEL_", "SINFO_", "SLURM_TIME_"))
        }
    try:
        done = subprocess.run(
            words,
            input=stdin,
            env=env,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            start_new_session=True,  # Stop must not kill an sbatch that may have submitted already
        )
    except FileNotFoundError:
        raise LaunchError(
            f"Slurm's {words[0]} is not on the PATH. Run Jupyter on your cluster's login node, "
            "or reach other machines with --hosts."
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"{words[0]} did not answer in {timeout_s:g} s. Slurm may be busy: try again.") from None
    if done.returncode:
        raise LaunchError(f"Slurm refused:\n{(done.stderr or done.stdout).strip()}")
    return done.stdout
