import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nbddp.launch.remote import wire
from nbddp.protocol import codec


@given(st.lists(st.lists(st.sampled_from([0, 1, 2**18 - 1, 2**18, 2**18 + 1]), max_size=3), max_size=3))
def test_records_survive_chunks_and_heartbeats(sizes):
    records = [[np.arange(size).astype("uint8") for size in own] for own in sizes]
    chunks = [
        part
        for record in records
        for chunk in wire.split(codec.encode(record))
        for part in (bytes(chunk), wire.HEARTBEAT)
    ]
    assert all(len(chunk) <= 2**18 for chunk in chunks)
    decoded = [codec.decode(frames) for frames in map(wire.Joiner().feed, chunks) if frames]
    assert [[a.tobytes() for a in record] for record in decoded] == [[a.tobytes() for a in r] for r in records]
