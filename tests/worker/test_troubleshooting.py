"""The puzzles of docs/reference/troubleshooting.md."""

import contextlib
import sys

import pytest
import torch
import torch.multiprocessing as mp
from torch import nn, optim

import shardstep
from tests.processes import reserved_port


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def wrap(model, **settings):
    return shardstep.DistributedOptimizer(model, optim.SGD(model.parameters(), lr=0.1), **settings)


def backward(model, label):
    outputs = model(torch.randn(6, 4) + label)
    (outputs - label).square().mean().backward()
    return outputs.detach()


def train_with_the_rank_as_the_label():
    model, history = make_model(shardstep.rank()), []
    with wrap(model) as optimizer:
        for _ in range(10):
            optimizer.zero_grad()
            outputs = backward(model, shardstep.rank())
            optimizer.step()
            history.append((outputs, optimizer.job.digest()))
    return history


def test_outputs_differ_between_ranks_while_the_weights_are_equal_at_every_step(pair):
    first, second = pair.run(train_with_the_rank_as_the_label)
    for (outputs, digest), (other_outputs, other_digest) in zip(first, second, strict=True):
        assert not torch.allclose(outputs, other_outputs)
        assert digest == other_digest
    assert len({digest for _, digest in first}) == 10


def train_and_save(rank, model, servers, file):
    model = model or make_model(seed=rank)
    torch.manual_seed(rank)
    with wrap(model, servers=servers, job=file.name, rank=rank, world_size=2) as optimizer:
        for _ in range(5):
            optimizer.zero_grad()
            backward(model, rank)
            optimizer.step()
        torch.save(model.state_dict(), f"{file}-{rank}")


def test_a_model_built_in_each_process_or_handed_to_them_is_saved_the_same(servers, tmp_path):
    for name, model in (("own", None), ("handed", make_model(seed=0))):
        mp.spawn(train_and_save, (model, servers, tmp_path / name), nprocs=2)
    first, *others = (torch.load(file) for file in tmp_path.iterdir())
    assert len(others) == 3
    assert first["1.num_batches_tracked"] == 5
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def sub_worker(group, folder):
    model = nn.Linear(1, 1, bias=False)
    with wrap(model, job=f"group-{group}") as optimizer:
        model(torch.tensor([10.0 * group + shardstep.rank()])).backward()
        optimizer.average_gradients()
        (folder / f"{group}-{shardstep.rank()}").write_text(str(model.weight.grad.item()))


def start_sub_workers(folder):
    # Forked, to spare eight imports of torch. The parent has no optimizer of its own.
    mp.start_processes(sub_worker, (folder,), nprocs=4, start_method="fork")


def test_groups_of_sub_workers_are_separate_jobs_on_the_same_servers(pair, tmp_path):
    pair.run(start_sub_workers, tmp_path)
    averages = {file.name: float(file.read_text()) for file in tmp_path.iterdir()}
    assert averages == {f"{g}-{rank}": 10 * g + 0.5 for g in range(4) for rank in range(2)}


def join_a_job():
    wrap(make_model(0), timeout=1)


@pytest.mark.parametrize("second_port_has_a_server", [True, False])
def test_ranks_given_different_ports_each_say_where_they_tried_and_who_is_missing(
    host, second_port_has_a_server
):
    with contextlib.ExitStack() as stack:
        first = host.server().address
        second = f"127.0.0.1:{stack.enter_context(reserved_port())}"
        if second_port_has_a_server:
            host.server(listen=second)
        command = (sys.executable, "-c", f"from {__name__} import join_a_job; join_a_job()")
        workers = [
            host.start(*command, SHARDSTEP_SERVERS=address, RANK=rank, WORLD_SIZE=2)
            for rank, address in enumerate((first, second))
        ]
        workers[0].fails(69, f"after 1 s: rank 1 of 2 has not reached {first}")
        said = "rank 0 of 2 has not reached" if second_port_has_a_server else "finds no server at"
        workers[1].fails(69, f"{said} {second}")
