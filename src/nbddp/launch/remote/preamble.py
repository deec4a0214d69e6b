"""The shell lines that come before an agent: the user's ``--setup``, and the choice of an interpreter."""

import re
import shlex
import sys
from collections.abc import Sequence

PYTHON = '"$nbddp_python"'
"""The interpreter that ``lines`` has chosen, as a word for the shell."""

# A script's shell lacks the functions that a terminal's has. Running it as a login shell would reset the notebook's
# PATH, and would still miss a ~/.bashrc that returns unless it is interactive. So a command that calls one of these,
# or asks whether it exists, first borrows a terminal's functions, and those of its variables that are not set here.
# A trap sees such commands, also in sourced files. Stand-in functions would make `command -v mamba` true everywhere.
_BORROWING = r"""nbddp_lend() {
    declare -f
    for name in $(compgen -e | grep -Ev '^(CONDA_(PREFIX.*|SHLVL|DEFAULT_ENV)|VIRTUAL_ENV)$'); do
        printf '[ -n "${%s+set}" ] || export %s=%q\n' "$name" "$name" "${!name}"
    done
    printf 'PATH=$PATH:%q\n' "$PATH"
}
nbddp_borrow() {
    local nbddp_name=${1%% [0-9&>]*} nbddp_flags
    case $nbddp_name in
        "command -"[vV]" "* | "type "* | "hash "* | "which "*) nbddp_name=${nbddp_name##* } ;;
        *) nbddp_name=${nbddp_name%% *} ;;
    esac
    case $nbddp_name in conda | mamba | micromamba | module | ml | spack | workon) ;; *) return 0 ;; esac
    shopt -s extglob
    for nbddp_flags in -lic -ic; do
        declare -F $nbddp_name >/dev/null ||
            eval "$(bash $nbddp_flags "$(declare -f nbddp_lend); nbddp_lend >&9" 9>&1 &>/dev/null </dev/null)" || :
    done
    declare -F $nbddp_name >/dev/null || case $nbddp_name in
        conda) eval "$(CONDA_AUTO_ACTIVATE_BASE=false "${CONDA_EXE:-conda}" shell.bash hook 2>/dev/null)" ;;
        *mamba) type -P $nbddp_name >/dev/null && eval "$($nbddp_name shell hook --shell bash 2>/dev/null)" ;;
    esac || :
}
set -o functrace; trap 'nbddp_borrow "$BASH_COMMAND" "$_"' DEBUG"""
_BY_NAME = r"(conda|mamba|source)\s+activate\b"
_BY_PATH = r"/activate\b|\bworkon\b"


def lines(setup: Sequence[str], python: str | None) -> list[str]:
    """They set ``PYTHON``. With ``setup`` they need bash, and a line of it that fails ends the start, and is named."""
    named = python or sys.executable
    default = f"nbddp_python={'~/' + shlex.quote(named[2:]) if named.startswith('~/') else shlex.quote(named)}"
    if not setup:
        return [default]
    before = ["nbddp_conda=${CONDA_PREFIX-} nbddp_venv=${VIRTUAL_ENV-}", _BORROWING]
    return [*before, *map(_checked, setup), "trap - DEBUG", default, *([] if python else _choice("\n".join(setup)))]


def _choice(setup: str) -> list[str]:
    """The notebook may have inherited the very environment that is activated, and yet run in another."""
    # conda's hook, as in ~/.bashrc, activates base unasked.
    conda = '[ "${CONDA_PREFIX-}" != "$nbddp_conda" ] && [ "${CONDA_DEFAULT_ENV-}" != base ]'
    venv = '[ "${VIRTUAL_ENV-}" != "$nbddp_venv" ]'
    if re.search(_BY_PATH, setup):
        conda += ' || [ "$(type -P python)" = "${CONDA_PREFIX-}/bin/python" ]'
        venv += ' || [ "$(type -P python)" = "${VIRTUAL_ENV-}/bin/python" ]'
    if re.search(_BY_NAME, setup):
        conda = "true"
    return [
        f'if {is_activated} && [ -x "${{{variable}:-/nowhere}}/bin/python" ]; '
        f"then nbddp_python=${variable}/bin/python; fi"
        for variable, is_activated in (("CONDA_PREFIX", conda), ("VIRTUAL_ENV", venv))  # which may stand on top
    ]


def _checked(line: str) -> str:
    complaint = shlex.quote(f"nbddp: this set-up line failed: {line}")
    return f"eval {shlex.quote(line)} </dev/null >&2 || {{ echo {complaint} >&2; exit 1; }}"
