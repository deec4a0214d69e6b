import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbddp import NbddpError
from nbddp.launch import hostlist

TWO = (("a", 4), ("b", 2))


def test_ranges_keep_their_zeros_and_their_order():
    assert hostlist.expand("gpu-[09-10,3], r[1-2]n[1-2]") == [
        "gpu-09",
        "gpu-10",
        "gpu-3",
        "r1n1",
        "r1n2",
        "r2n1",
        "r2n2",
    ]


@given(st.lists(st.from_regex(r"(a|gpu-|r1n)[0-9]{0,3}", fullmatch=True), max_size=30))
def test_compressing_loses_no_host(names):
    assert sorted(hostlist.expand(hostlist.compress(names))) == sorted(set(names))


@pytest.mark.parametrize(
    "given", ["a:4,b:2", "a:4, b:2,", "a:4 b:2", ["a:4", "b:2"], [("a", 4), ("b", 2)], "a:3,b,b,a"]
)
def test_spellings_of_the_option(given):
    assert hostlist.parse(given) == TWO


@pytest.mark.parametrize(
    "data",
    [
        b"a:4\nb:2",
        b"# mine\n\na slots=4 max_slots=8\n  b\tslots = 2  # old\n",
        b"\xef\xbb\xbfa 4\r\nb 2\r\n",
        b"a 4 all.q@a UNDEFINED\nb 1 gpu.q@b.example.org <NULL>\nb 1 all.q@b 0,0:0,1\n",
        b"a : 4\nb: 2\n",
        "a\na\na\na\nb\nb\n".encode("utf-16"),
    ],
)
def test_forms_of_a_host_file(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert hostlist.parse(str(tmp_path / "hosts")) == hostlist.read(tmp_path / "hosts") == TWO


@pytest.mark.parametrize(
    ("text", "slots"),
    [
        ("10.0.0.1 node1\n10.0.0.2\tnode2.example.org node2", (("10.0.0.1", None), ("10.0.0.2", None))),
        (
            "10.0.0.1 node1 slots=4\n10.0.0.2 node2 2\n10.0.0.3 gpus=8",
            (("10.0.0.1", 4), ("10.0.0.2", 2), ("10.0.0.3", 8)),
        ),
        ("10.0.0.1 node1:4\nme@10.0.0.2 node2", (("10.0.0.1", 4), ("me@10.0.0.2", None))),
        ("a 4 me@b\nc 2 all.q@c.example.org", (("a", 4), ("me@b", None), ("c", 2))),
        ("10.0.0.1 10.0.0.2", (("10.0.0.1", None), ("10.0.0.2", None))),
        ("a slots=22\nb 22\nc:022", (("a", 22), ("b", 22), ("c", 22))),
    ],
)
def test_an_address_with_its_names_is_one_host_and_a_count_may_be_22(tmp_path, text, slots):
    (tmp_path / "hosts").write_text(text)
    assert hostlist.read(tmp_path / "hosts") == hostlist.parse(slots) == slots


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("a;b", "is not a host"),
        ("a:0", "is not a host"),
        ("a:22", "looks like a port. Write just a,.* write a:022"),
        ("a:4,me@b:2222", "looks like a port"),
        ("a[3-1]", "rising ranges"),
        ("a[1-999999999999]", "at most 100,000"),
        (",", "names no host"),
        ("no/such/file", "cannot be read"),
    ],
)
def test_what_is_no_host_is_refused(given, message):
    with pytest.raises(NbddpError, match=message):
        hostlist.parse(given)
