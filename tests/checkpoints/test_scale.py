"""A resume and the commands cope with large checkpoints, and with many."""

import json
import subprocess

import torch
from torch import nn, optim

import shardstep
from tests.checkpoints.files import flip_a_bit, marked_steps, part
from tests.processes import BIN, PATIENCE, Host, tool

MIB = 2**20


def test_values_that_change_servers_do_not_pile_up_on_the_first(tmp_path):
    values = torch.arange(32 * MIB, dtype=torch.int32).float()

    def run(chunk_bytes, weights):
        """Returns the first server's peak memory."""
        model = nn.ParameterList([weights])
        with Host(tmp_path) as host:
            servers = [host.server("--shared-memory", 0, "--threads", 1) for _ in range(3)]
            settings = {"servers": [each.address for each in servers], "chunk_bytes": chunk_bytes}
            stock = optim.SGD(model.parameters(), lr=1, momentum=0.5)
            with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
                peak = servers[0].memory("VmHWM")
                if not optimizer.job.resumed:
                    model[0].grad = -values
                    optimizer.step()
                assert torch.equal(model[0], values)
                assert torch.equal(optimizer.state_dict()["state"][0]["momentum_buffer"], -values)
                return peak

    run(MIB, torch.zeros_like(values))
    in_place = run(MIB, torch.ones_like(values))
    # 171 of the 256 MiB pass through that server, and 57 of those stay there.
    assert run(MIB // 4, torch.ones_like(values)) < in_place + 32 * MIB


def test_damage_that_shows_only_after_values_have_moved_gives_way_to_an_older_checkpoint(two):
    values = torch.arange(12.0 * MIB)

    def wrap(chunk_bytes):
        model = nn.ParameterList([values.clone()])
        settings = {"servers": [server.address for server in two], "chunk_bytes": chunk_bytes}
        return model, shardstep.DistributedOptimizer(
            model, optim.SGD(model.parameters()), **settings
        )

    model, optimizer = wrap(MIB)
    with optimizer:
        model[0].grad = values
        optimizer.step()
    flip_a_bit(part(two[1], 1))  # In its middle, after 6 MiB for the other server.
    model, optimizer = wrap(MIB // 4)
    with optimizer:
        assert (optimizer.job.resumed, optimizer.job.step) == (True, 0)
        assert torch.equal(model[0], values)


def test_more_checkpoints_than_file_descriptors_are_copied_and_resharded(host, tmp_path):
    server, model = host.server(folder=tmp_path / "data" / "server-0"), nn.Linear(2, 2)
    settings = {"servers": server.address, "checkpoint_every": 1, "checkpoint_keep": 1000}
    with shardstep.DistributedOptimizer(
        model, optim.SGD(model.parameters()), **settings
    ) as adapted:
        for _ in range(100):
            model(torch.ones(2)).sum().backward()
            adapted.step()
    server.kill()
    assert marked_steps(server) == list(range(101))
    for options in (["--out", tmp_path / "copy"], ["--shards", "2"]):
        command = [BIN / "shardstep-ckpt", "reshard", tmp_path / "data", "--json", *options]
        done = subprocess.run(
            ["prlimit", "--nofile=80", *command], capture_output=True, timeout=PATIENCE, check=True
        )
        assert json.loads(done.stdout)["steps"] == list(range(100, -1, -1))
    tool(
        "diff", tmp_path / "data", "--step", 1, "--against", tmp_path / "copy", "--against-step", 1
    )
