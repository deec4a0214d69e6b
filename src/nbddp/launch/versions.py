"""An agent's first words. They are JSON, since nothing may be unpickled until both ends are known to agree."""

import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from nbddp.errors import LaunchError
from nbddp.launch import hostlist

Hello = dict[str, Any]
_RECORDS = ("protocol/*.py", "results/*.py", "launch/options.py", "audits.py", "errors.py", "features.py")


def hello(**place: Any) -> bytes:
    return json.dumps({"versions": own(), "python": sys.executable, **place}).encode()


def mismatch(hellos: Mapping[str, Hello]) -> LaunchError | None:
    """``hellos`` are by host."""
    ours, hosts = own(), defaultdict(list)
    for host, said in hellos.items():
        for name, version in ours.items():
            if (theirs := said["versions"].get(name)) != version:
                has = f"{name} {theirs}" if theirs else f"no {name}"
                hosts[f"{has}, in {said['python']}, and the notebook has {name} {version}"].append(host)
    if not hosts:
        return None
    lines = [f"  {hostlist.compress(names)}: {text}" for text, names in hosts.items()]
    advice = "Install the same versions there, or name another interpreter with --python"
    culprits = dict.fromkeys(host for names in hosts.values() for host in names)
    return LaunchError("\n".join(["The hosts' versions differ from the notebook's.", *lines, advice]), culprits)


def own() -> dict[str, str | None]:
    # Two clones may call themselves by one version, and still not understand each other.
    package = Path(__file__).parent.parent
    records = b"".join(path.read_bytes() for pattern in _RECORDS for path in sorted(package.glob(pattern)))
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "torch": installed("torch"),
        "nbddp": f"{installed('nbddp')} (protocol {hashlib.sha256(records).hexdigest()[:7]})",
    }


def installed(package: str) -> str | None:
    try:
        return metadata.version(package).partition("+")[0]  # a laptop's CPU build may drive a server's CUDA build
    except metadata.PackageNotFoundError:
        return None
