"""Ways to flood a notebook, and what Jupyter's server would make of the result."""

import bisect
import itertools
import json
from datetime import datetime

PRINTING = {
    "lines": "print(rank, i)",
    "empty lines": "os.write(1, b'\\n' * 100_000)",
    "both streams by turns": "print(rank, i, file=sys.stderr if i % 2 else sys.stdout)",
    "invalid UTF-8 and control bytes": "os.write(1, b'%d %d ' % (rank, i) + b'\\xff\\x01' * 400 + b'\\n')",
    "a line without end": "os.write(1, b'x' * 100_000)",
    "a bar": "print(f'\\r{i}', end='')",
    "clearing": "clear_output(wait=True); print(rank, i)",
    "displays": "display(HTML(f'{rank} {i}'))",
    "updates": "handles[i % 100].update(HTML(f'{rank} {i}'))",
}
LOGGING = {
    "points": "nbddp.log(loss=0.5)",
    "10,000 names": "nbddp.log({f'metric {k}': 0.5 for k in range(10_000)})",
}
WINDOW_S = 3
MOST_MESSAGES, MOST_BYTES = 3000, 3_000_000
"""The server's defaults, for one window."""


def endless(statement):
    """A cell that repeats this, with ``i`` counting up."""
    handles = "handles = [display(HTML(''), display_id=True) for _ in range(100)]" * ("handles" in statement)
    return f"""%%ddp
import itertools, os, sys
from IPython.display import HTML, clear_output
{handles}
for i in itertools.count():
    {statement}
"""


def busiest_window(cell):
    """The most messages, and the most bytes of text, that any window held."""
    messages = sorted(cell.messages, key=sent_at)
    times, sizes = list(map(sent_at, messages)), [_size(m) if m["msg_type"] == "stream" else 0 for m in messages]
    totals = list(itertools.accumulate(sizes, initial=0))
    windows = [(start, bisect.bisect_right(times, time + WINDOW_S)) for start, time in enumerate(times)]
    return max(end - start for start, end in windows), max(totals[end] - totals[start] for start, end in windows)


def saved_bytes(cell):
    return len(json.dumps(cell.outputs, ensure_ascii=False).encode())


def _size(message):
    parts = [message[part] for part in ("header", "parent_header", "metadata", "content")]
    return len(json.dumps(parts, default=str, ensure_ascii=False).encode())


def sent_at(message):
    # Dates stay strings in a process that has made an ipyparallel client.
    return datetime.fromisoformat(str(message["header"]["date"])).timestamp()
