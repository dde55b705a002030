"""Rows on disk: spilled from memory, in checkpoints, and under shardstep-ckpt."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import shardstep
from tests.processes import Host, tool

ROWS, DIM, STEPS = 6000, 64, 12
EVERY_ID = (torch.arange(ROWS) - ROWS // 2) * 10**15


def batch(step):
    return (torch.rand(1500, generator=torch.Generator().manual_seed(step)) ** 2 * ROWS).long()


def train(servers, until, **settings):
    """Returns the step that it began at, and every weight."""
    torch.manual_seed(0)
    table = shardstep.Embedding("table", DIM, optimizer="sparse_adam")
    model = nn.ModuleDict(
        {"t": table, "sparse": nn.Embedding(ROWS, 8, sparse=True), "head": nn.Linear(DIM, 8)}
    )
    settings = {"servers": [server.address for server in servers], "job": "job"} | settings
    stock = optim.Adagrad(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        first = optimizer.job.step
        for places in map(batch, range(first, until)):
            optimizer.zero_grad()
            (model.head(table(EVERY_ID[places])) - model.sparse(places)).square().sum().backward()
            optimizer.clip_grad_norm_(100)
            optimizer.step()
        table(EVERY_ID + 1)  # An evaluation that leaves gradients on.
        optimizer.prefetch_rows({table: EVERY_ID + 2})
        with torch.no_grad():
            return first, model.state_dict() | {"table": table(EVERY_ID)}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The data folder and the weights of a run on one server that has all rows in memory."""
    folder = tmp_path_factory.mktemp("reference")
    with Host(folder) as host:
        servers = [host.server()]
        _, weights = train(servers, STEPS)
        assert servers[0].expect(r"([\d.]+)% of \d+ row reads")[1] == "100.00"
    return folder, weights


SMALL = ("--table-memory", "256KiB")


@pytest.mark.parametrize(("shards", "flags"), [(3, ()), (1, SMALL), (2, SMALL)])
def test_spilling_and_the_shard_count_change_no_bits(host, tmp_path, reference, shards, flags):
    servers = [host.server(*flags) for _ in range(shards)]
    assert_same_bits(train(servers, STEPS)[1], reference[1])
    hit_rate = float(servers[0].expect(r"([\d.]+)% of \d+ row reads")[1])
    assert hit_rate < 90 if flags else hit_rate == 100
    tool("diff", tmp_path, "--against", reference[0], "--optimizer")


@pytest.mark.parametrize("how", ["as it was", "resharded"])
def test_a_resumed_run_ends_with_the_same_bits(host, tmp_path, reference, how):
    with Host(tmp_path) as earlier:
        train([earlier.server(*SMALL) for _ in range(2)], 5)
    if how == "resharded":
        tool("reshard", tmp_path, "--shards", 3)
    servers = [host.server(*SMALL) for _ in range(2 if how == "as it was" else 3)]
    first, weights = train(servers, STEPS)
    assert first == 5
    assert_same_bits(weights, reference[1])
    tool("verify", tmp_path)


def test_a_checkpoint_taken_during_training_holds_its_own_step(host, tmp_path, reference):
    with Host(tmp_path) as earlier:
        train([earlier.server(*SMALL)], 9, checkpoint_every=5)
    for path in tmp_path.glob("*/jobs/*/*-step-9.*"):
        path.unlink()
    first, weights = train([host.server()], STEPS)
    assert first == 5
    assert_same_bits(weights, reference[1])


def test_export_has_the_trained_rows_and_evaluation_makes_none(reference, tmp_path):
    folder, weights = reference
    tool("export", folder, "--out", tmp_path / "out.safetensors")
    trained = torch.cat([batch(step) for step in range(STEPS)]).unique()
    assert len(trained) < ROWS
    expected = {name: value for name, value in weights.items() if name != "table"}
    expected |= {"table.ids": EVERY_ID[trained], "table.weight": weights["table"][trained]}
    assert_same_bits(load_file(tmp_path / "out.safetensors"), expected)

    shown = {tensor["name"]: tensor for tensor in tool("show", folder, "--json")["tensors"]}
    assert (shown["table"]["kind"], shown["table"]["shape"]) == ("table", [len(trained), DIM])
    assert (shown["sparse.weight"]["kind"], shown["sparse.weight"]["shape"]) == (
        "sparse",
        [ROWS, 8],
    )
    assert shown["table"]["norm"] == pytest.approx(expected["table.weight"].double().norm().item())


def test_diff_and_verify_find_changed_rows(reference, tmp_path):
    folder, _ = reference
    assert "table" in tool("diff", folder, "--against-step", 0, code=1)
    shutil.copytree(folder, tmp_path / "copy")
    (part,) = tmp_path.glob(f"copy/*/jobs/*/*-step-{STEPS}.shard-*.sst")
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 4
    part.write_bytes(data)
    assert re.search(r'"table"', tool("verify", tmp_path / "copy", code=65))
