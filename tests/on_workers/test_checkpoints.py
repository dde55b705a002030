"""The checkpoints of a job that steps on its workers, and what the tools make of them."""

import re
import signal
import threading

import pytest
import torch
from lion_pytorch import Lion
from safetensors.torch import load_file, save_file
from torch import nn, optim

import shardstep
from tests.elastic.forks import Forked
from tests.parity.net import CHUNK_BYTES, Net, batches
from tests.processes import BIN, tool, wait_until


def train(steps, out=None, cls=optim.NAdam, pause_at=None, **settings):
    model = Net(shardstep.rank())
    stock = cls(model.parameters())
    inputs, targets = batches(shardstep.rank())
    settings |= {"job": "job", "chunk_bytes": CHUNK_BYTES}
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        optimizer.job.register_state("scheduler", scheduler)
        for step in range(optimizer.job.step, steps):
            if step == pause_at and shardstep.rank() == 0:
                optimizer.job.checkpoint()
                print("saved")
                threading.Event().wait()
            optimizer.zero_grad()
            batch = step % len(inputs)
            nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            scheduler.step()
    print("digest", optimizer.job.digest())
    if out and shardstep.rank() == 0:
        tensors = {
            f"optimizer.{name}.{key}": value
            for name, parameter in model.named_parameters()
            for key, value in stock.state[parameter].items()
        }
        save_file({k: v.clone() for k, v in (model.state_dict() | tensors).items()}, out)


def digest_of(workers):
    (digest,) = {re.search(r"digest (\w+)", worker.succeeds())[1] for worker in workers}
    return digest


@pytest.fixture
def start(host):
    def start_two(servers, *arguments, **keywords):
        addresses = ",".join(server.address for server in servers)
        variables = {"SHARDSTEP_SERVERS": addresses, "WORLD_SIZE": 2}
        return [
            Forked(host, train, *arguments, variables=variables | {"RANK": rank}, **keywords)
            for rank in range(2)
        ]

    return start_two


def test_the_tool_shows_verifies_exports_and_compares_it(host, start, tmp_path):
    servers = [host.server(), host.server()]
    workers = start(servers, 10, tmp_path / "own", checkpoint_every=4)
    digest_of(workers)
    assert workers[0].output.count('so it runs with step_on="workers"') == 1
    folders = [server.folder for server in servers]

    assert "optimizer.head.weight.exp_avg" in tool("show", *folders)
    checked = tool("verify", *folders, "--json")["checkpoints"]
    assert {(each["step"], each["status"]) for each in checked} == {
        (4, "ok"),
        (8, "ok"),
        (10, "ok"),
    }

    tool("export", *folders, "--out", tmp_path / "weights")
    Net(5).load_state_dict(load_file(tmp_path / "weights"), strict=True)
    tool("export", *folders, "--optimizer", "--out", tmp_path / "all")
    torch.testing.assert_close(
        load_file(tmp_path / "all"), load_file(tmp_path / "own"), rtol=0, atol=0
    )

    tool("diff", *folders, tmp_path / "own", "--optimizer")
    assert "exp_avg" not in tool("diff", *folders, "--against-step", 8, code=1)
    assert "exp_avg" in tool("diff", *folders, "--against-step", 8, "--optimizer", code=1)


def test_it_resumes_on_another_number_of_servers(host, start, tmp_path):
    old = [host.server(), host.server()]
    digest_of(start(old, 5))
    folders = [tmp_path / f"new-{shard}" for shard in range(3)]
    tool("reshard", *(server.folder for server in old), "--out", *folders)
    resumed = start([host.server(folder=folder) for folder in folders], 12, resume="must")
    assert digest_of(resumed) == digest_of(start([host.server()], 12))


def test_one_rank_alone_saves_and_killed_servers_lose_nothing_of_that(host, start):
    servers = [host.server(), host.server()]
    workers = start(servers, 12, pause_at=7)
    workers[0].expect("saved")
    for process in (*servers, *workers):
        process.kill()
    resumed = start([host.server(folder=server.folder) for server in servers], 12)
    assert digest_of(resumed) == digest_of(start([host.server()], 12))
    assert "step 7" in resumed[0].output


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=["SIGUSR1", "SIGTERM"])
def test_a_signal_to_the_server_saves_the_present_step(host, start, number):
    server = host.server()
    workers = start([server], 10**9)
    server.expect("checkpoint of step 0 is durable")
    status = ("status", "--servers", server.address, "--json")
    wait_until(lambda: tool(*status, program="shardstep")["jobs"][0]["step"] > 3, "some steps")
    server.signal(number)
    step = int(server.expect(r"checkpoint of step ([1-9]\d*) is durable")[1])
    for process in (server, *workers):
        process.kill()
    resumed = start([host.server(folder=server.folder)], step + 2)
    assert digest_of(resumed) == digest_of(start([host.server()], step + 2))


@pytest.mark.parametrize(("cls", "name"), [(optim.RAdam, "RAdam"), (optim.Adam, "step_on")])
def test_another_optimizer_is_refused_and_the_checkpoint_stays(host, start, cls, name):
    servers = [host.server()]
    expected = digest_of(start(servers, 3))
    for worker in start(servers, 5, cls=cls):
        worker.fails(78, name)
    assert digest_of(start(servers, 3, resume="must")) == expected


def test_it_starts_from_imported_weights(host, start, tmp_path):
    weights = {name: value.clone() for name, value in Net(9).state_dict().items()}
    save_file(weights, tmp_path / "given")
    tool("import", tmp_path / "data", "--job", "job", "--from", tmp_path / "given")
    server = host.server(folder=tmp_path / "data" / "server-0")
    digest_of(start([server], 0, tmp_path / "own"))
    torch.testing.assert_close(load_file(tmp_path / "own"), weights, rtol=0, atol=0)
    digest_of(start([server], 3))
    tool("verify", server.folder)


def in_python(name):
    """modes_worker.cc has the same."""
    layer = nn.Linear(4, 3)
    for parameter in layer.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)
    net = nn.parallel.DistributedDataParallel(layer)
    if name == "lion":
        optimizer = Lion(layer.parameters(), lr=0.01)
    else:
        optimizer = optim.LBFGS(layer.parameters(), lr=0.1, max_iter=1, max_eval=2)

    def closure():
        optimizer.zero_grad()
        inputs = (torch.arange(32) * (shardstep.rank() + 2)).cos().view(8, 4)
        net(inputs).tanh().sub(0.5).square().mean().backward()
        return 0

    for _ in range(12):
        optimizer.step(closure)
    return layer.state_dict()


@pytest.mark.parametrize("name", ["lion", "lbfgs"])
def test_a_cpp_optimizer_of_any_class_resumes_and_matches_ddp(host, pair, tmp_path, name):
    def run(servers, steps):
        command = (BIN / "modes-worker", name, steps, tmp_path / "out")
        for worker in host.workers(2, *command, SHARDSTEP_SERVERS=servers):
            worker.succeeds()
        return load_file(tmp_path / "out")

    three = host.cluster(3)
    run(three, 5)
    resumed = run(three, 12)
    torch.testing.assert_close(resumed, run(host.cluster(1), 12), rtol=0, atol=0)
    torch.testing.assert_close(resumed, dict(pair.run(in_python, name)[0]), rtol=0, atol=1e-5)
