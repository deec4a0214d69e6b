import pytest

import nbddp
from support import ROOT

PRELUDE = f"""
import os, sys
sys.path.append({str(ROOT / "tests")!r})
from gossip import *
from nbddp.decentralized import *
"""


@pytest.fixture(scope="module")
def ranks(request):
    """As many as the module's ``RANKS``, or the test's parameter, with ``gossip`` imported."""
    with nbddp.Cluster(getattr(request, "param", None) or request.module.RANKS, device="cpu") as cluster:
        cluster.run(PRELUDE)
        cluster.prelude = PRELUDE
        yield cluster
