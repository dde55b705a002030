"""Every case, in Python and in C++, against real DistributedDataParallel on Gloo."""

import functools

import pytest
from safetensors.torch import load_file, save_file

from tests.parity.backends import (
    Ddp,
    DdpWithoutMasters,
    OnWorkers,
    Shardstep,
    Unsynchronised,
    assert_all_match,
    assert_close,
    run_case,
)
from tests.parity.cases import CASES, TOLERANCES
from tests.parity.net import Net, batches
from tests.processes import BIN, Host, Process

CPP_CASES = Process(BIN / "parity-worker", "--list").succeeds().split()


@functools.cache
def ddp_result(ranks, name, step_on="servers"):
    """Rank 0's: the other ranks' buffers are stale until DDP's next forward."""
    if step_on == "servers":
        return ranks.run(run_case, Ddp, CASES[name])[0]
    if name.endswith("float16_parameters"):
        return ranks.run(run_case, DdpWithoutMasters, CASES[name])[0]
    return ddp_result(ranks, name)


def assert_far(actual, expected, name):
    """The weights alone must show it, so that the case would notice if nothing were averaged."""
    weights = [key for key in expected if key.endswith(".weight")]
    gap = max((actual[key].double() - expected[key].double()).abs().max() for key in weights)
    assert gap > 2 * TOLERANCES[name]


@pytest.mark.parametrize("name", CASES)
def test_python_matches_ddp_and_would_not_without_synchronisation(ranks, name):
    expected = ddp_result(ranks, name)
    assert_all_match(ranks.run(run_case, Shardstep, CASES[name]), expected, TOLERANCES[name])
    assert_far(ranks.run(run_case, Unsynchronised, CASES[name])[0], expected, name)


@pytest.mark.parametrize("name", CASES)
def test_workers_on_the_test_device_match_ddp_beside_one_on_the_host(ranks, name):
    results = ranks.run(run_case, Shardstep, CASES[name], "test", "test", "cpu")
    assert_all_match(results, ddp_result(ranks, name), TOLERANCES[name])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("devices", [["cpu"], ["test", "test", "cpu"]], ids=["host", "test-device"])
def test_stepping_on_the_workers_matches_ddp(ranks, name, devices):
    results = ranks.run(run_case, OnWorkers, CASES[name], *devices)
    assert_all_match(results, ddp_result(ranks, name, "workers"), TOLERANCES[name])


@pytest.fixture(scope="module")
def cpp_results(servers, tmp_path_factory):
    """Runs every C++ case with some number of workers, and returns the folder of results."""

    @functools.cache
    def run(size, step_on):
        folder = tmp_path_factory.mktemp("cpp")
        for rank in range(size):
            inputs, targets = batches(rank)
            weights = {name: p.detach() for name, p in Net(seed=rank).named_parameters()}
            save_file(weights | {"inputs": inputs, "targets": targets}, folder / f"given-{rank}")
        with Host(folder) as host:
            variables = {"SHARDSTEP_SERVERS": servers, "SHARDSTEP_JOB": f"cpp-{size}-{step_on}"}
            variables["SHARDSTEP_STEP_ON"] = step_on
            for worker in host.workers(size, BIN / "parity-worker", folder, **variables):
                worker.succeeds()
        return folder

    return run


@pytest.mark.parametrize("name", CPP_CASES)
@pytest.mark.parametrize("step_on", ["servers", "workers"])
def test_cpp_matches_ddp_and_would_not_without_synchronisation(ranks, cpp_results, name, step_on):
    expected = ddp_result(ranks, name, step_on)
    folder = cpp_results(ranks.size, step_on)
    for rank in range(ranks.size):
        assert_close(load_file(folder / f"{name}-{rank}"), expected, TOLERANCES[name])
    assert_far(load_file(folder / f"{name}-alone"), expected, name)
