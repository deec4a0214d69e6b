from hypothesis import given
from hypothesis import strategies as st

from nbddp.client.textview import as_text
from nbddp.protocol.rank import Text
from nbddp.supervisor.runs.terminal import LONGEST_LINE, Screen
from nbddp.supervisor.runs.transcript import HOLD_S, Transcript
from nbddp.wording import parse_ranges, ranges


def say(transcript, rank, text, now=0.0):
    transcript.add(rank, Text("stdout", text), now)


def test_a_line_waits_a_moment_for_the_other_ranks():
    transcript = Transcript(range(2))
    say(transcript, 0, "same\nalone\n")
    assert transcript.take(0) == []
    say(transcript, 1, "same\n", now=HOLD_S / 2)
    assert list(map(as_text, transcript.take(HOLD_S / 2))) == ["[0-1] same"]
    assert list(map(as_text, transcript.take(HOLD_S))) == ["[0] alone"]


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("abc"), st.floats(0, 1))))
def test_each_ranks_lines_all_come_out_in_its_own_order(writes):
    transcript, outputs, now = Transcript(range(3)), [], 0
    for rank, text, pause_s in writes:
        now += pause_s
        say(transcript, rank, text + "\n", now)
        outputs += transcript.take(now)
    transcript.close()
    outputs += transcript.take(now)
    for rank in range(3):
        assert [o.item.text for o in outputs if rank in o.ranks] == [text for r, text, _ in writes if r == rank]


@given(st.lists(st.sampled_from(["a", "bc", "\r", "\n", "\r\n", "\x1b[2K", "\x1b[31m"])), st.integers(0, 50))
def test_where_text_is_split_makes_no_difference(parts, at):
    text, whole, split = "".join(parts), Screen(), Screen()
    assert whole.write(text) + whole.close() == split.write(text[:at]) + split.write(text[at:]) + split.close()


def test_nested_bars_are_redrawn_in_place():
    screen = Screen()
    assert screen.write("\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1") == []
    assert screen.open_lines() == ["outer 1", "inner 1"]


def test_an_endless_line_keeps_its_head_and_tail():
    screen = Screen()
    for part in ["head", *["x" * 10_000] * 100, "tail"]:
        screen.write(part)
    (line,) = screen.close()
    assert line.startswith("head") and line.endswith("tail") and len(line) <= LONGEST_LINE


@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_read_back(numbers):
    assert set(parse_ranges(ranges(numbers), "--ranks")) == numbers
