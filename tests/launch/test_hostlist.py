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
        "a\na\na\na\nb\nb\n".encode("utf-16"),
    ],
)
def test_forms_of_a_host_file(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert hostlist.parse(str(tmp_path / "hosts")) == hostlist.read(tmp_path / "hosts") == TWO


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("a;b", "is not a host"),
        ("a:0", "is not a host"),
        ("a[3-1]", "rising ranges"),
        ("a[1-999999999999]", "at most 100,000"),
        (",", "names no host"),
        ("no/such/file", "cannot be read"),
    ],
)
def test_what_is_no_host_is_refused(given, message):
    with pytest.raises(NbddpError, match=message):
        hostlist.parse(given)
