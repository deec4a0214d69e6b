"""Running Slurm's commands."""

import os
import subprocess
from collections.abc import Mapping

from nbddp.errors import LaunchError

DEADLINE_S, QUERY_S = 60.0, 8.0
# A user's habits, such as SQUEUE_PARTITION, would hide jobs, change formats, or ask another cluster about our job's id.
_HABITS = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SLURM_TIME_", "SLURM_CLUSTERS")


def run(
    *words: str, stdin: str = "", env: Mapping[str, str] | None = None, cluster: str = "", timeout_s: float = DEADLINE_S
) -> str:
    """What the command printed. Raises ``LaunchError`` with Slurm's own words."""
    if env is None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_HABITS)}
    if cluster:
        words = (words[0], f"--clusters={cluster}", *words[1:])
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
