"""The notebook's folder, import path and environment, on their way to where ranks are started."""

import contextlib
import os
import re
import socket
import sys
import tempfile
from collections.abc import Mapping

from nbddp.protocol import host as m
from nbddp.protocol.client import Surroundings

_HOST_BOUND = re.compile(
    r"(PATH|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|TMP(DIR)?|TEMP|HOSTNAME|DISPLAY|LANG|MAIL|KRB5CCNAME|VIRTUAL_ENV|_"
    r"|PYTHON(HOME|PATH)|CUDA_(HOME|PATH)|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|LOADEDMODULES|SLURM.*|MODULE.*"
    r"|(LD|DYLD|LC|SSH|XDG|DBUS|NVIDIA|CONDA|JPY|LMOD|BASH|_)_.*)"
)
_INSTALLED = re.compile(
    r"CC|CXX|CPP|FC|CUDAHOSTCXX|(C|CPP|CXX|LD)FLAGS|CPATH|(LIBRARY|C_INCLUDE|CPLUS_INCLUDE|PKG_CONFIG|HIP|ROCM)_PATH"
    r"|ROCM_HOME|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
"""These name what a machine has installed. A cluster's nodes have the same, but a laptop and a server do not."""


def current(is_elsewhere: bool = False) -> Surroundings:
    folder = ""
    with contextlib.suppress(FileNotFoundError):  # it has been deleted
        folder = os.getcwd()
    return Surroundings(folder, sys.executable, tuple(map(str, sys.path)), dict(os.environ), is_elsewhere)


def for_another_host(now: Surroundings, first_env: Mapping[str, str], has_first_env: bool) -> m.Adopt:
    """``first_env`` is the notebook's when that host was started."""
    names = [name for name in now.env.keys() | first_env.keys() if not _HOST_BOUND.fullmatch(name)]
    names = [name for name in names if has_first_env or not _INSTALLED.fullmatch(name)]
    changes = {name: now.env.get(name) for name in names if now.env.get(name) != first_env.get(name)}
    defaults = {} if has_first_env else {name: now.env[name] for name in names if name in now.env}
    return m.Adopt(now.folder, now.executable, now.path, defaults, changes)


def for_this_host(now: Surroundings) -> m.Adopt:
    gone: dict[str, str | None] = dict.fromkeys(os.environ)
    return m.Adopt(now.folder, now.executable, now.path, {}, gone | dict(now.env), is_same_host=True)


def adopt(notebook: m.Adopt) -> str:
    """Take them on, in this process. Returns what the user should know, if that falls short."""
    for name, default in notebook.defaults.items():
        os.environ.setdefault(name, default)
    for name, value in notebook.changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if notebook.is_same_host:
        sys.path[:], tempfile.tempdir = notebook.path, None
    elif os.path.dirname(notebook.executable) == os.path.dirname(sys.executable):  # python or python3
        sys.path[:] = dict.fromkeys([*notebook.path, *sys.path])
    try:
        if notebook.folder:
            os.chdir(notebook.folder)
    except OSError:
        return f"{socket.gethostname()} has no {notebook.folder}, so its ranks work in {os.getcwd()}."
    return ""
