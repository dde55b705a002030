"""step() returns early, and no way of reading a parameter sees the old values."""

import copy
import pickle
import signal
import threading

import pytest
import torch
from torch import nn

import shardstep
from tests.transport.jobs import WIDTH, new_model, step, wrap

READERS = {
    "forward": lambda model: model(torch.ones(WIDTH)),
    "a function": lambda model: torch.addmm(
        torch.eye(WIDTH), model[3].weight, mat2=model[0].weight
    ),
    "a list": lambda model: torch.cat([layer.weight for layer in model]),
    "data": lambda model: model[1].weight.data.clone(),
    "state_dict": lambda model: model.state_dict()["2.weight"].clone(),
    "deepcopy": lambda model: copy.deepcopy(model)[0].weight,
    "pickle": lambda model: pickle.loads(pickle.dumps(model[0].weight)),
    "torch.compile": lambda model: torch.compile(lambda x: x @ model[0].weight, backend="eager")(
        torch.ones(WIDTH)
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_waits_for_a_server_that_is_late(host, reader):
    server = host.server()
    read = READERS[reader]
    plain, model = new_model(), new_model()
    with wrap(plain, server.address, job="plain") as optimizer:
        step(plain, optimizer)
    expected = read(plain)
    with wrap(model, server.address, overlap=True) as optimizer:
        server.signal(signal.SIGSTOP)
        step(model, optimizer)  # It would hang here without overlap.
        optimizer.zero_grad(set_to_none=False)
        assert (optimizer.job.step, model[0].weight.shape) == (1, (WIDTH, WIDTH))
        threading.Timer(0.1, server.signal, [signal.SIGCONT]).start()
        actual = read(model)
    assert torch.equal(actual, expected)
    assert type(actual) is type(expected)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_an_edit_is_still_noticed(servers):
    model = new_model()
    optimizer = wrap(model, servers, job="overlap-edit", overlap=True)
    step(model, optimizer)
    model[1].weight.data.clamp_(-0.01, 0.01)
    with pytest.raises(shardstep.UsageError, match=r'"1\.weight" was edited'):
        step(model, optimizer)


def test_a_server_that_dies_is_named_at_the_first_use(host):
    server = host.server()
    model = new_model()
    optimizer = wrap(model, server.address, overlap=True)
    server.signal(signal.SIGSTOP)
    step(model, optimizer)
    server.kill()
    for layer in model[:2]:
        with pytest.raises(shardstep.PeerLostError, match=server.address):
            layer.weight.sum()


def test_what_it_cannot_follow_is_refused(servers):
    sparse = nn.Embedding(4, 4, sparse=True)
    for number, (model, settings, phrase) in enumerate(
        [
            (torch.compile(new_model()), {}, "compiled or scripted"),
            (new_model(), {"slots": 2}, "elastic"),
            (new_model(), {"mode": "async"}, "asynchronous"),
            (sparse, {}, "sparse ones or tables"),
        ]
    ):
        with pytest.raises(shardstep.UsageError, match=f"overlap .*{phrase}"):
            wrap(model, servers, job=f"overlap-refused-{number}", overlap=True, **settings)
