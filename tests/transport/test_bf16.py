"""bfloat16 on the wire, over float32 masters."""

import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import shardstep
from tests.processes import BIN, ROOT, tool, wait_until
from tests.transport.jobs import new_model, step, train_and_count, wrap


@pytest.mark.parametrize(
    ("wire", "crossings"), [("bf16", 1), ("bf16-gradients", 1.5), ("bf16-weights", 1.5)]
)
def test_it_halves_its_part_of_the_traffic_and_shared_memory_changes_no_bit(host, wire, crossings):
    server = host.server()
    digest, measured = train_and_count(server, job="tcp", wire=wire, shared_memory=0)
    assert measured == pytest.approx(crossings, abs=0.02)
    assert train_and_count(server, job="shared", wire=wire)[0] == digest


def rounded(tensor):
    return tensor.detach().bfloat16().float()


@pytest.mark.parametrize("settings", [{}, {"overlap": True}, {"mode": "async"}, {"slots": 1}])
def test_it_is_torch_with_that_rounding_and_feedback_in_a_fixed_job(host, tmp_path, settings):
    torch.manual_seed(0)
    gradients = torch.randn(30, 5000)
    model = nn.ParameterList([torch.randn(5000)])
    master = model[0].detach().clone()
    oracle = optim.SGD([master], lr=2**-7)
    owed = torch.zeros(5000)
    server = host.server()
    stock = optim.SGD(model.parameters(), lr=2**-7)
    optimizer = shardstep.DistributedOptimizer(
        model, stock, servers=server.address, wire="bf16", **settings
    )
    is_fixed = settings.keys() <= {"overlap"}
    for number, _ in optimizer.job.slots(30) if "slots" in settings else enumerate(gradients):
        if number > 0 or is_fixed:
            assert torch.equal(model[0], rounded(master))
        optimizer.zero_grad()
        (model[0] * gradients[number]).sum().backward()
        optimizer.step()
        master.grad = rounded(gradients[number] + owed)
        if is_fixed:
            owed = gradients[number] + owed - master.grad
        oracle.step()
    optimizer.close()
    assert torch.equal(model[0], rounded(master))
    tool("export", server.folder, "--job", "default", "--out", tmp_path / "out.safetensors")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["0"], master)
    assert not torch.equal(master, rounded(master))


def test_a_resumed_worker_gets_the_rounded_weights_that_it_left_with(host):
    server = host.server()
    model = new_model()
    with wrap(model, server.address, wire="bf16") as first:
        step(model, first)
    with wrap(new_model(), server.address, wire="bf16", resume="must") as second:
        assert second.job.digest() == first.job.digest()


def disagree():
    with pytest.raises(shardstep.MismatchError, match="gradients as bf16"):
        wrap(new_model(), None, wire="bf16" if shardstep.rank() else "fp32")


def test_ranks_must_agree(pair):
    pair.run(disagree)


def test_a_wire_that_would_change_nothing_is_warned_of(host, capfd):
    with wrap(new_model(), host.server().address, wire="bf16-weights", step_on="workers"):
        pass
    wait_until(lambda: "no weights travel" in capfd.readouterr().err, "the warning")

    command = (BIN / "shardstep", "run", "--wire", "bf16", "--", sys.executable)
    output = host.start(*command, ROOT / "examples" / "with_ddp.py").succeeds()
    assert output.count("takes no bf16 from wire") == 1
