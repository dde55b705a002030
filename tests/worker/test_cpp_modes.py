"""Tables, Hogwild and elastic jobs in C++ give what they give in Python, which is held to DDP."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import shardstep
from tests.processes import BIN

STEPS = 12
EXAMPLES = 64


class Net(nn.Module):
    """modes_worker.cc has the same."""

    def __init__(self):
        super().__init__()
        self.table = shardstep.Embedding("table", 4)
        self.bag = shardstep.EmbeddingBag("bag", 4, optimizer="sparse_adam", mode="sum")
        self.sparse = nn.Embedding(10, 4, sparse=True)
        self.head = nn.Linear(4, 1)
        for parameter in self.parameters():
            parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)

    def loss(self, ids):
        bags = torch.stack([ids * -3, ids % 5 * 2**60], 1)
        hidden = self.table(ids - 30) + self.bag(bags) + self.sparse(ids % 10)
        outputs = self.head(nn.functional.dropout(hidden, 0.25))
        return nn.functional.mse_loss(outputs.flatten(), ids.cos())


def in_python(settings):
    if settings and os.environ["RANK"] != "0":
        return None
    net = Net()
    optimizer = shardstep.DistributedOptimizer(
        net, optim.Adagrad(net.parameters(), 0.05), **settings
    )
    job = optimizer.job
    scaler = shardstep.GradScaler("cpu", init_scale=1024, growth_interval=3)

    def step(ids):
        optimizer.zero_grad()
        scaler.scale(net.loss(ids)).backward()
        scaler.unscale_(optimizer)
        optimizer.clip_grad_norm_(1)
        scaler.step(optimizer)
        scaler.update()

    with optimizer:
        if "slots" in settings:
            for ids in job.loader(range(EXAMPLES), 8, STEPS, scaler=scaler):
                step(ids)
        while job.step < STEPS:
            torch.manual_seed(job.slot_seed(job.step, job.rank))
            step((torch.arange(8) * (job.rank + 2) + job.step) % EXAMPLES)
        ids = torch.arange(EXAMPLES)
        results = {
            "table": net.table(ids - 30),
            "bag": net.bag(ids * -3, ids),
            "sparse": net.sparse.weight,
            "head": net.head.weight,
            "scale": torch.tensor([scaler.get_scale()]),
        }
    return {name: value.detach() for name, value in results.items()}


@pytest.mark.parametrize(
    ("settings", "workers"), [({}, 2), ({"slots": 4}, 3), ({"mode": "async"}, 1)]
)
def test_a_stopped_and_resumed_cpp_job_matches_python(host, pair, tmp_path, settings, workers):
    variables = {f"SHARDSTEP_{name.upper()}": value for name, value in settings.items()}
    servers = host.cluster(3)
    for steps in (5, STEPS):
        command = (BIN / "modes-worker", steps, tmp_path / "out")
        for worker in host.workers(workers, *command, SHARDSTEP_SERVERS=servers, **variables):
            worker.succeeds()
    expected = pair.run(in_python, settings)[0]
    assert expected["scale"] == 1024 * 2 ** (STEPS // 3)
    torch.testing.assert_close(load_file(tmp_path / "out"), expected, rtol=0, atol=1e-6)
