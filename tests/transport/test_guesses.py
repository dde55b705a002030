"""Servers send weights before they are sure of the step, and a wrong guess changes no bit."""

import pytest
import torch
from torch import nn, optim

from tests.processes import tool
from tests.transport.jobs import MODEL_BYTES, WIDTH, new_model, wrap

LOOSE, TIGHT = 1e3, 1e-3


def models_sent(server):
    status = tool("status", "--json", "--servers", server.address, program="shardstep")
    return status["jobs"][0]["sent_bytes"] / MODEL_BYTES


def backward(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(WIDTH)).square().mean().backward()


@pytest.mark.parametrize("slots", [None, 1], ids=["fixed", "elastic"])
def test_weights_are_sent_twice_only_when_a_clip_begins_to_bind(host, slots):
    norms = [LOOSE, LOOSE, TIGHT, TIGHT, TIGHT, LOOSE, LOOSE, TIGHT]
    server, model, oracle = host.server(), new_model(), new_model()
    with wrap(model, server.address, slots=slots, shared_memory=0) as optimizer:
        before = models_sent(server)
        for step, _ in optimizer.job.slots(len(norms)) if slots else enumerate(norms):
            backward(model, optimizer)
            optimizer.clip_grad_norm_(norms[step])
            optimizer.step()
        assert models_sent(server) - before == len(norms) + 2

    stock = optim.SGD(oracle.parameters(), lr=0.1)
    for norm in norms:
        backward(oracle, stock)
        assert TIGHT < nn.utils.clip_grad_norm_(oracle.parameters(), norm) < LOOSE
        stock.step()
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=0, atol=1e-7)


def test_a_right_guess_has_the_bits_of_a_step_without_one(host):
    """The step after one that was clipped is not guessed, and the first of a run is."""
    servers, digests = host.cluster(1), []
    for job, runs in (("at once", [[TIGHT, LOOSE]]), ("resumed", [[TIGHT], [LOOSE]])):
        for norms in runs:
            model = new_model()
            with wrap(model, servers, job=job) as optimizer:
                for norm in norms:
                    backward(model, optimizer)
                    optimizer.clip_grad_norm_(norm)
                    optimizer.step()
        digests.append(optimizer.job.digest())
    assert digests[0] == digests[1]
