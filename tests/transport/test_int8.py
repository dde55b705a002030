"""int8 on the wire, in synchronous jobs and for the backend."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.processes import tool
from tests.ranks import Ranks
from tests.transport.jobs import new_model, step, train_and_count, wrap

STEPS = 40


@pytest.mark.parametrize("step_on", ["servers", "workers"])
def test_it_quarters_the_traffic_and_shared_memory_changes_no_bit(host, step_on):
    server, settings = host.server(), {"wire": "int8", "step_on": step_on}
    digest, crossings = train_and_count(server, job="tcp", shared_memory=0, **settings)
    assert crossings == pytest.approx(2 * 132 / 512, abs=0.01)
    assert train_and_count(server, job="shared", **settings)[0] == digest


def gradient_of(rank):
    """Every block has one value so large that plain rounding would lose all the others."""
    gradient = torch.linspace(0.5, 1.5, 10_000) * (rank + 1)
    gradient[::128] = 2000.0
    return gradient


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(10_000))

    def forward(self, rank):
        return (self.weight * gradient_of(rank)).sum()


def descend(way, max_norm=None, **settings):
    """The weights after many steps down one slope."""
    model = plain = Linear()
    optimizer = optim.SGD(model.parameters(), lr=1 / STEPS)
    slots = [(step, dist.get_rank()) for step in range(STEPS)]
    if way == "backend":
        model = DistributedDataParallel(model)
    else:
        settings |= {"slots": dist.get_world_size()} if way == "elastic" else {"step_on": way}
        optimizer = shardstep.DistributedOptimizer(model, optimizer, wire="int8", **settings)
        slots = optimizer.job.slots(STEPS)
    for number, slot in slots:
        optimizer.zero_grad()
        model(slot).backward()
        if max_norm:
            optimizer.clip_grad_norm_(max_norm if number % 3 == 2 else 1e9)
        optimizer.step()
    if way != "backend":
        optimizer.close()
    return plain.weight.detach()


def descend_with(way, settings):
    return descend(way, **settings)


def check_slope(weights, size):
    for each in weights:
        assert torch.equal(each, weights[0])
    exact = -sum(map(gradient_of, range(size))) / size
    error = (weights[0] - exact)[exact > -1000]
    # Plain rounding would be out by the whole slope, 1.5 or more on average. Feedback ends owing up
    # to half a level, and stochastic rounding adds noise that cancels over the elements.
    assert 0 < error.abs().mean() < 1.0
    assert error.mean().abs() < 2000 / 127 / 2 / STEPS


@pytest.mark.parametrize("way", ["servers", "workers", "elastic"])
def test_values_below_one_step_still_arrive_and_all_ranks_agree(ranks, way):
    check_slope(ranks.run(descend, way), ranks.size)


@pytest.mark.parametrize("way", ["servers", "elastic"])
def test_neither_chunks_nor_transport_change_a_bit_even_if_a_clip_binds_at_times(pair, way):
    first, second = pair.run(descend, way, 100.0)
    assert torch.equal(first, second)
    for settings in (
        {"chunk_bytes": 16384, "shared_memory": 0},
        {"connections": 2, "shared_memory": 0},
    ):
        assert torch.equal(pair.run(descend_with, way, settings | {"max_norm": 100.0})[1], first)


@pytest.mark.parametrize("settings", [{}, {"overlap": True}])
def test_a_device_that_quantises_gives_the_host_s_bits(host, monkeypatch, settings):
    def train(job):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 70), nn.LayerNorm(70), nn.Linear(70, 1))
        with wrap(model, server.address, job=job, wire="int8", **settings) as optimizer:
            for number in range(8):
                optimizer.zero_grad()
                for _ in range(1 + number % 2):
                    (
                        model(torch.randn(300)).square() * (torch.inf if number == 3 else 0.1)
                    ).backward()
                if number == 5:
                    optimizer.average_gradients()
                optimizer.step()
        return optimizer.job.digest()

    server = host.server()
    on_the_host = train("host")
    monkeypatch.setenv("SHARDSTEP_TEST_DEVICE", "1")
    assert train("device") == on_the_host


@pytest.fixture(scope="module")
def on_two_hosts(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    with Ranks(3, servers, folder, "shardstep", [0, 0, 1], SHARDSTEP_WIRE="int8") as ranks:
        yield ranks


@pytest.mark.parametrize("way", ["backend", "servers", "workers"])
def test_the_backend_and_sums_on_hosts(on_two_hosts, way):
    check_slope(on_two_hosts.run(descend, way), 3)


def overflow_and_sum():
    model = DistributedDataParallel(nn.Linear(5000, 1, bias=False))
    inputs = torch.ones(5000)
    for value in (torch.inf, 1.0):
        inputs[77] = value if dist.get_rank() == 1 else 1.0
        model.zero_grad()
        model(inputs).backward()
        assert model.module.weight.grad.isfinite().all() == (value == 1.0)
    own = gradient_of(0).round()
    dist.all_reduce(own)
    assert torch.equal(own, 3 * gradient_of(0).round())


def test_the_backend_keeps_an_overflow_and_leaves_a_script_s_own_sums_exact(on_two_hosts):
    on_two_hosts.run(overflow_and_sum)


def test_a_step_that_overflows_is_skipped(host):
    model = new_model()
    with wrap(model, host.server().address, wire="int8") as optimizer:
        step(model, optimizer)
        digest = optimizer.job.digest()
        model[0].weight.grad[3, 3] = torch.inf
        optimizer.step()
        assert (optimizer.job.skipped, optimizer.job.digest()) == (True, digest)
        step(model, optimizer)
        assert not optimizer.job.skipped


@pytest.mark.parametrize("settings", [{}, {"overlap": True}])
def test_the_checkpoint_has_the_very_weights_that_the_workers_have(host, tmp_path, settings):
    server, model = host.server(), new_model()
    for _ in range(2):
        with wrap(model, server.address, wire="int8", **settings) as optimizer:
            for _ in range(3):
                step(model, optimizer)
    assert optimizer.job.step == 6
    tool("export", server.folder, "--job", "default", "--out", tmp_path / "out")
    torch.testing.assert_close(
        load_file(tmp_path / "out"), dict(model.state_dict()), atol=0, rtol=0
    )


@pytest.mark.parametrize("settings", [{}, {"slots": 1}])
def test_an_infinite_weight_spoils_no_other(host, settings):
    model = nn.ParameterList([torch.tensor([-torch.inf, 0.0, 0.0])])
    with wrap(model, host.server().address, wire="int8", **settings) as optimizer:
        for _ in optimizer.job.slots(3):
            model[0][1:].sum().backward()
            optimizer.step()
    torch.testing.assert_close(model[0].data, torch.tensor([-torch.inf, -0.3, -0.3]))
