"""Runs that succeed, and yet train wrongly."""

import pytest

import mistakes


@pytest.fixture(scope="module")
def cluster(pair, tmp_path_factory):
    return mistakes.prepare(pair, tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("name", mistakes.MISTAKES)
def test_a_mistake_gets_its_warning_and_no_other(cluster, name):
    mistakes.assert_warns(cluster, name)


@pytest.mark.parametrize("name", mistakes.HEALTHY)
def test_a_healthy_pattern_gets_none(cluster, name, capsys):
    mistakes.assert_silent(cluster, name, capsys)
