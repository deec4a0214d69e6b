"""The shell lines that come before an agent: the user's ``--setup``, and the choice of an interpreter."""

import re
import shlex
import sys
from collections.abc import Sequence

PYTHON = '"$nbddp_python"'
"""The interpreter that ``lines`` has chosen, as a word for the shell."""

# A script's shell lacks the functions that a terminal's has. Running it as a login shell would reset the notebook's
# PATH, and would still miss a ~/.bashrc that returns unless it is interactive. So the first call of one of these
# borrows a terminal's functions, and those of its variables that are not set here.
_TERMINALS_FUNCTIONS = r"""nbddp_lend() {
    declare -f
    for name in $(compgen -e | grep -Ev '^(CONDA_(PREFIX.*|SHLVL|DEFAULT_ENV)|VIRTUAL_ENV)$'); do
        printf '[ -n "${%s+set}" ] || export %s=%q\n' "$name" "$name" "${!name}"
    done
    printf 'PATH=$PATH:%q\n' "$PATH"
}
nbddp_borrow() {
    unset -f "$1"; shopt -s extglob
    for nbddp_flags in -lic -ic; do
        declare -F "$1" >/dev/null ||
            eval "$(bash $nbddp_flags "$(declare -f nbddp_lend); nbddp_lend >&9" 9>&1 &>/dev/null </dev/null)"
    done
    declare -F "$1" >/dev/null || case $1 in
        conda) eval "$(CONDA_AUTO_ACTIVATE_BASE=false "${CONDA_EXE:-conda}" shell.bash hook 2>/dev/null)" ;;
        *mamba) eval "$("${MAMBA_EXE:-$1}" shell hook --shell bash 2>/dev/null)" ;;
    esac
    "$@"
}
for nbddp_name in conda mamba micromamba module ml spack workon; do
    declare -F $nbddp_name >/dev/null || eval "$nbddp_name() { nbddp_borrow $nbddp_name \"\$@\"; }"
done"""
_ACTIVATIONS = {"CONDA_PREFIX": r"(conda|mamba|source)\s+activate\b", "VIRTUAL_ENV": r"/activate\b|\bworkon\b"}
"""A virtual environment may stand on top of conda's, so it comes last."""


def lines(setup: Sequence[str], python: str | None) -> list[str]:
    """They set ``PYTHON``. With ``setup`` they need bash, and a line of it that fails ends the start, and is named."""
    named = python or sys.executable
    choice = [f"nbddp_python={'~/' + shlex.quote(named[2:]) if named.startswith('~/') else shlex.quote(named)}"]
    if not setup:
        return choice
    before = [_TERMINALS_FUNCTIONS]
    for variable, activation in {} if python else _ACTIVATIONS.items():
        # The notebook may have inherited the very environment that is activated, and yet run in another.
        is_activated = any(re.search(activation, line) for line in setup)
        before.append(f"nbddp_{variable}=" + ("" if is_activated else f"${variable}"))
        choice.append(
            f'if [ "${{{variable}-}}" != "$nbddp_{variable}" ] && [ -x "${{{variable}:-/nowhere}}/bin/python" ]; '
            f"then nbddp_python=${variable}/bin/python; fi"
        )
    return [*before, *map(_checked, setup), *choice]


def _checked(line: str) -> str:
    complaint = shlex.quote(f"nbddp: this set-up line failed: {line}")
    return f"eval {shlex.quote(line)} </dev/null >&2 || {{ echo {complaint} >&2; exit 1; }}"
