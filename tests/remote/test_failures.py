"""What goes wrong around remote modules, and what is refused."""

import signal
import time

import pytest
import torch
from torch import nn

import shardstep
from tests.limits.raw_client import RawClient, encode, frames
from tests.processes import reserved_port
from tests.remote.models import host_parts, loss_of, sandwich, stock


class FailsBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ArithmeticError("no way back")


def moody(mood, x=None):
    if mood == "raise":
        raise ValueError("the input is cursed")
    if mood == "hang":
        print("hanging")
        time.sleep(10**6)
    return object() if mood == "object" else FailsBackwards.apply(x) if mood == "back" else mood


def call_once(mood="well", **settings):
    print("answer:", shardstep.RemoteModule("f", **settings)(mood))


def call_and_stay():
    call_once()
    time.sleep(10**6)


def test_an_exception_reaches_the_caller_with_its_traceback_and_the_host_goes_on(place):
    host = place.start(shardstep.serve, "f", moody)
    remote = place.module("f")
    future = remote.forward_async("raise")
    for _ in range(2):
        with pytest.raises(
            shardstep.RemoteError, match='"f": ValueError: the input is cursed'
        ) as e:
            future.wait()
    assert "in moody\n" in str(e.value)
    with pytest.raises(shardstep.RemoteError, match="ArithmeticError: no way back"):
        remote("back", torch.ones(1, requires_grad=True)).backward()
    with pytest.raises(shardstep.RemoteError, match="object cannot travel"):
        remote("object")
    assert remote("well") == "well"
    remote.close()
    host.succeeds()


def test_an_unknown_name_is_told_the_known_ones(place):
    place.start(shardstep.serve, "encoder", moody)
    place.module("encoder")
    caller = place.start(call_once, timeout=1)
    caller.fails(69, '"f" is not there after 1 s: nobody serves that name, only "encoder"')


def test_a_host_without_callers_gives_up_and_a_second_of_one_name_is_refused(place):
    place.start(shardstep.serve, "f", moody, timeout=1).fails(69, "has had 0 of 1 callers")
    place.start(shardstep.serve, "g", moody)
    remote = place.module("g")
    place.start(shardstep.serve, "g", moody).fails(64, 'already has a host of "g"')
    assert remote("well") == "well"


def test_a_wrong_address_is_named_and_any_order_of_starting_works(host, place):
    with reserved_port() as port:
        place.settings["servers"] = address = f"127.0.0.1:{port}"
        for process in (
            place.start(call_once, timeout=1),
            place.start(shardstep.serve, "f", moody, timeout=1),
        ):
            process.fails(69, f"there is no server at {address}")
        caller = place.start(call_once)
        caller.expect("there is no server")
        host.server(listen=address)
    served = place.start(shardstep.serve, "f", moody, callers=2)
    assert "answer: well" in caller.succeeds()
    assert "answer: well" in place.start(call_once).succeeds()
    served.succeeds()


@pytest.mark.parametrize(
    ("number", "what"),
    [(signal.SIGKILL, "disconnected"), (signal.SIGSTOP, "has been silent for 3 s")],
    ids=["killed", "stopped"],
)
def test_a_lost_host_is_named(place, number, what):
    host = place.start(shardstep.serve, "f", moody, timeout=3 if number == signal.SIGSTOP else 600)
    caller = place.start(call_once, "hang", timeout=600)
    host.expect("hanging")
    host.signal(number)
    caller.fails(75, f'the host of "f" {what}')


def test_a_lost_caller_is_named_once_the_others_have_left(place):
    host = place.start(shardstep.serve, "f", moody)
    remote, caller = place.module("f"), place.start(call_and_stay)
    caller.expect("answer")
    caller.kill()
    host.expect(rf"its caller \S+:{caller.pid} disconnected")
    assert remote("well") == "well"
    remote.close()
    host.fails(75)


def test_a_lost_server_is_named_at_both_ends(own_server):
    host = own_server.start(shardstep.serve, "f", moody)
    remote = own_server.module("f")
    own_server.server.kill()
    host.fails(75, f"server {own_server.server.address} disconnected")
    with pytest.raises(shardstep.PeerLostError, match=own_server.server.address):
        remote("well")


def test_a_caller_that_ignores_its_credit_or_sends_nonsense_harms_nobody_else(own_server):
    own_server.start(shardstep.serve, "f", moody)
    remote, job = own_server.module("f"), own_server.settings["job"]

    def paired(name):
        client = RawClient(own_server.server.address)
        own_server.host.callback(client.close)
        client.send("Seek", job=job, name=name, timeout_ms=600_000, process="raw")
        return client, client.receive("Paired")["body"]["pair"]

    client, pair = paired("f")
    client.send("Relay", b"\x20" + bytes(15) + b"\xff" * 32, pair=pair)
    client.receive("Unpaired")

    deaf = RawClient(own_server.server.address)
    own_server.host.callback(deaf.close)
    deaf.send("Offer", job=job, name="deaf", timeout_ms=600_000)
    client, pair = paired("deaf")
    client.socket.sendall(frames(encode("Relay", pair=pair), bytes(1 << 20)) * 100)
    assert "without credit" in client.refusal()["text"]
    assert remote("well") == "well"


@pytest.fixture
def model(place):
    place.served = place.start(host_parts, "middle")
    return sandwich(place.module)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("Adam", {"slots": 2}, "this one is elastic"),
        ("Adam", {"mode": "async"}, "this one is asynchronous"),
        ("Adam", {"wire": "bf16"}, "sends bf16"),
        ("Adam", {"overlap": True}, "overlap is not supported"),
        ("SGD", {}, "is served with Adam, and the rest of the model has SGD"),
    ],
    ids=["elastic", "async", "bf16", "overlap", "optimizer"],
)
def test_jobs_that_cannot_have_remote_modules_are_refused(place, model, kind, settings, named):
    with pytest.raises(shardstep.UsageError, match=named):
        place.optimizer(model, stock(model.parameters(), kind), **settings)


def test_calls_that_would_leave_out_the_remote_part_are_refused_and_the_job_goes_on(place, model):
    with place.optimizer(model, stock(model.parameters())) as optimizer:
        loss_of(model, 0).backward()
        with pytest.raises(shardstep.UsageError, match=r"average_gradients\(\) is not supported"):
            optimizer.average_gradients()
        optimizer.step()
        with pytest.raises(shardstep.UsageError, match=r"load_state_dict\(\) is not supported"):
            optimizer.load_state_dict(optimizer.state_dict())
        with pytest.raises(shardstep.UsageError, match="in the model of another optimizer"):
            place.optimizer(model[2], name="other")
        for parameter in model.parameters():
            parameter.grad = None
        loss_of(model, 1).backward()
        with pytest.raises(shardstep.UsageError, match="have not been zeroed"):
            optimizer.step()
        optimizer.zero_grad()
        loss_of(model, 1).backward()
        optimizer.step()
        assert optimizer.job.step == 2


def test_a_trained_module_that_is_not_in_the_model_is_refused_at_the_step(place, model, capfd):
    local = nn.ModuleList([model[0], model[-1]])
    with place.optimizer(local, stock(local.parameters())) as optimizer:
        loss_of(model, 0).backward()
        assert "so nothing steps it" in capfd.readouterr().err
        with pytest.raises(shardstep.UsageError, match="nothing would step it"):
            optimizer.step()


def test_a_host_whose_job_does_not_close_fails_too(place, model):
    with pytest.raises(KeyError), place.optimizer(model, stock(model.parameters())):
        raise KeyError
    model[2].close()
    place.served.fails(75, "left a job that had not closed")


def serve_renormed():
    module = nn.Embedding(4, 2, max_norm=0.1)
    shardstep.serve("f", module, stock(module.parameters()))


def test_a_host_that_edits_its_weights_is_refused(place):
    place.start(serve_renormed)
    remote = place.module("f")
    with place.optimizer(remote) as optimizer:
        remote(torch.tensor([1])).sum().backward()
        with pytest.raises(shardstep.UsageError, match='"weight" was edited by its host'):
            optimizer.step()
        optimizer.job.push_weights()
        optimizer.step()


def test_what_a_host_cannot_train_is_refused_before_it_serves(place):
    sparse, dense = nn.Embedding(3, 2, sparse=True), nn.Linear(1, 1)
    with pytest.raises(shardstep.UsageError, match="only dense parameters"):
        shardstep.serve("f", sparse, torch.optim.SGD(sparse.parameters()), **place.settings)
    used = stock(dense.parameters())
    dense(torch.ones(1)).backward()
    used.step()
    with pytest.raises(shardstep.UsageError, match="has state"):
        shardstep.serve("f", dense, used, **place.settings)
