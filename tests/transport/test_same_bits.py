"""How the bytes travel changes no bit, in any parity case."""

import functools

import pytest

from tests.parity.backends import Shardstep, assert_close, run_case
from tests.parity.cases import CASES

WAYS = {
    "tcp-on-three-connections": {"shared_memory": 0, "connections": 3},
    "overlap": {"overlap": True},
}
# Overlap refuses a compiled model.
PAIRS = [(name, way) for name in CASES for way in WAYS if "compile" not in name or way != "overlap"]


@functools.cache
def through_shared_memory(pair, name):
    return pair.run(run_case, Shardstep, CASES[name])[0]


@pytest.mark.parametrize(("name", "way"), PAIRS)
def test_every_case_ends_as_it_does_through_shared_memory(pair, name, way):
    for result in pair.run(run_case, functools.partial(Shardstep, **WAYS[way]), CASES[name]):
        assert_close(result, through_shared_memory(pair, name), 0)


@pytest.mark.parametrize("name", ["adam_with_l2", "sgd_nesterov"])
def test_overlap_on_the_test_device(pair, name):
    backend = functools.partial(Shardstep, overlap=True)
    for result in pair.run(run_case, backend, CASES[name], "test"):
        assert_close(result, through_shared_memory(pair, name), 0)
