"""The backend keeps the contract that Gloo keeps, and refuses the rest by name."""

import pytest
import torch
import torch.distributed as dist

import shardstep
from tests.backend.contract import CHECKS, World, run_check, same
from tests.ranks import Ranks


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    "group",
    [
        ("gloo", 2),
        ("gloo", 3),
        ("shardstep", 2),
        ("shardstep", 3),
        ("test-device", 3),
        ("two-hosts", 3),
    ],
    ids=str,
)
def test_the_contract(groups, group, name):
    groups[group].run(run_check, name)


def beyond_gloo():
    world = World("cpu")
    short = world.input_of(world.rank, (5,), torch.int16)
    dist.all_reduce(short)
    same(short, sum(world.inputs((5,), torch.int16)))

    mean = torch.tensor([world.rank**2, -(world.rank**2)])
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert mean.tolist() == [1, -1]

    byte = world.input_of(world.rank, (5,), torch.float8_e4m3fn)
    dist.broadcast(byte, 1)
    same(byte.float(), world.input_of(1, (5,)))

    uneven = [world.input_of(rank, (rank + 1,)) for rank in world.ranks]
    outputs = [torch.zeros_like(each) for each in uneven]
    dist.all_gather(outputs, uneven[world.rank])
    same(outputs, uneven)

    matrix = world.input_of(world.rank)
    dist.all_reduce(matrix[:, 1])
    expected = world.input_of(world.rank)
    expected[:, 1] = sum(world.inputs())[:, 1]
    same(matrix, expected)


def test_further_dtypes_uneven_gathers_and_tensors_with_gaps(groups):
    groups["shardstep", 3].run(beyond_gloo)


def refusals():
    ones, rank = torch.ones(4), dist.get_rank()
    calls = {
        r"recv\(\) without src": lambda: dist.recv(ones),
        "ReduceOp.PREMUL_SUM": lambda: dist.all_reduce(ones, dist._make_nccl_premul_sum(2.0)),
        "ReduceOp.BAND of float32": lambda: dist.all_reduce(ones, dist.ReduceOp.BAND),
        "ReduceOp.MAX of a sparse": lambda: dist.all_reduce(ones.to_sparse(), dist.ReduceOp.MAX),
        r"broadcast\(\) of a tensor that is sparse": lambda: dist.broadcast(ones.to_sparse(), 0),
        "a list of 1 tensors for 2 ranks": lambda: dist.all_gather([ones], ones),
        "where it needs 8 float32": lambda: dist.all_gather_into_tensor(torch.ones(7), ones),
        "cannot split": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        "cannot send to rank": lambda: dist.isend(ones, rank),
    }
    for pattern, call in calls.items():
        with pytest.raises(shardstep.UsageError, match=pattern) as raised:
            call()
        assert isinstance(raised.value, RuntimeError)
    dist.all_reduce(ones)
    return ones


def test_the_rest_is_refused_by_name_and_the_group_goes_on(groups):
    same(groups["shardstep", 2].run(refusals), [torch.full((4,), 2.0)] * 2)


def gloo_beside():
    group, tensor = dist.new_group(backend="gloo"), torch.ones(())
    dist.monitored_barrier(group)
    dist.all_reduce(tensor, group=group)
    dist.destroy_process_group(group)
    return tensor.item()


def test_a_gloo_group_can_be_made_beside_it(groups):
    assert groups["shardstep", 2].run(gloo_beside) == [2, 2]


def noise(rank):
    return torch.randn(300_001, generator=torch.Generator().manual_seed(rank))


def sum_of_noise():
    tensor = noise(dist.get_rank())
    dist.all_reduce(tensor)
    return tensor


@pytest.mark.parametrize(
    ("servers", "variables"),
    [(1, {}), (3, {"SHARDSTEP_CHUNK_BYTES": 50000}), (3, {"SHARDSTEP_SHARED_MEMORY": 0})],
)
def test_sums_are_in_rank_order_on_any_number_of_servers(host, tmp_path, servers, variables):
    expected = noise(0) + noise(1) + noise(2)
    assert not expected.equal(noise(2) + noise(1) + noise(0))
    with Ranks(3, host.cluster(servers), tmp_path, "shardstep", **variables) as ranks:
        same(ranks.run(sum_of_noise), [expected] * 3)
