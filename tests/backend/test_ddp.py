"""DistributedDataParallel on the backend gives what it gives on Gloo."""

import pytest

from tests.backend.scripts import AMPLIFYING, SCRIPTS
from tests.backend.sync_batch_norm import check_against_one_large_batch
from tests.parity.backends import Ddp, assert_close, run_case
from tests.parity.cases import CASES, TOLERANCES


def compare(groups, backend, size, case):
    expected = groups["gloo", size].run(run_case, Ddp, case)
    for ours, theirs in zip(groups[backend, size].run(run_case, Ddp, case), expected, strict=True):
        assert_close(ours, theirs, TOLERANCES.get(case.__name__, 1e-5))


@pytest.mark.parametrize("name", CASES | SCRIPTS)
@pytest.mark.parametrize("size", [2, 3])
def test_a_script_matches_gloo(groups, size, name):
    compare(groups, "shardstep", size, (CASES | SCRIPTS)[name])


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("backend", ["test-device", "two-hosts"])
def test_a_script_on_the_test_device_or_on_two_hosts_matches_gloo(groups, backend, name):
    compare(groups, backend, 3, SCRIPTS[name])


@pytest.mark.parametrize("backend", ["gloo", "shardstep", "test-device"])
def test_sync_batch_norm_matches_one_large_batch(groups, backend):
    groups[backend, 3].run(check_against_one_large_batch)


@pytest.mark.parametrize("name", AMPLIFYING)
def test_a_compressing_hook_matches_gloo(groups, name):
    compare(groups, "shardstep", 2, AMPLIFYING[name])
