"""Calls and autograd, with no optimizer. The oracle is the same function in this process."""

import copy
import gc
import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import shardstep
from tests.processes import wait_until
from tests.remote.models import seeded

_results = weakref.WeakSet()


def product(a, b):
    return (a @ b).sum()


def echo(*args, **kwargs):
    return args, kwargs


def uneven(x, unused, scale):
    """It edits its input, and has outputs that are the same, constant and unused."""
    y = x.relu_() * scale
    return {"y": y, "again": y, "count": (x > 0).sum(), "spare": x.exp()}


def count_graphs(x=None):
    """With a tensor it makes a graph. Without, it says how many are alive."""
    if x is None:
        gc.collect()
        return len(_results)
    _results.add(result := x.sin())
    return result


def held_back(path, value):
    while not os.path.exists(path):
        time.sleep(0.01)
    return value


def layers():
    return seeded("layers", lambda: nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1)))


def serve_layers(**settings):
    shardstep.serve("f", layers(), **settings)


@pytest.fixture
def call(place):
    def start(function, variables=None, **settings):
        place.served = place.start(shardstep.serve, "f", function, variables=variables, **settings)
        return place.module("f")

    return start


def test_gradients_cross_the_call_and_the_host_returns_when_it_is_left(place, call):
    a, b = torch.ones(2, 5, requires_grad=True), torch.ones(5, 3, requires_grad=True)
    remote = call(product)
    remote(a, b).backward()
    assert torch.equal(a.grad, torch.full((2, 5), 3.0))
    assert torch.equal(b.grad, torch.full((5, 3), 2.0))
    assert place.served.running()
    remote.close()
    assert place.served.succeeds() == ""
    with pytest.raises(shardstep.UsageError, match="is closed"):
        remote(a, b)


def test_plain_values_and_tensors_of_every_kind_come_back_as_they_went(call):
    remote = call(echo)
    plain = (None, True, -(2**63), 0.1, "é\0", b"\xff", [], {1: [(), {"a": 2}], (1, 2): None})
    assert repr(remote(*plain, key=plain)) == repr((plain, {"key": plain}))
    dtypes = (torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64, torch.complex128)
    tensors = [torch.arange(15).to(dtype).view(3, 5).t() for dtype in dtypes]
    tensors += [torch.tensor(2.5), torch.empty(0, 3), torch.tensor([1j]).conj()]
    back = list(remote(*tensors)[0])
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in back)


@pytest.mark.parametrize("shared_memory", [0, None], ids=["tcp", "shared"])
def test_a_call_may_be_larger_than_any_frame_or_window(place, shared_memory):
    place.start(shardstep.serve, "f", echo, shared_memory=shared_memory)
    remote = place.module("f", shared_memory=shared_memory)
    tensors = [torch.arange(3, dtype=torch.uint8), torch.arange(70_000_001, dtype=torch.int32)]
    for back, sent in zip(remote(*tensors)[0], tensors, strict=True):
        assert torch.equal(back, sent)


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (print, "a builtin_function_or_method"),
        (nn.Linear(1, 1), "a Linear"),
        (2**64, "more than 64 bits"),
        (torch.eye(2).to_sparse(), "a sparse"),
        (torch.zeros(1, dtype=torch.uint16), "a tensor of uint16"),
    ],
    ids=["function", "module", "integer", "sparse", "dtype"],
)
def test_what_cannot_travel_is_refused_by_name(call, value, named):
    remote = call(echo)
    with pytest.raises(shardstep.UsageError, match=f"{named}.* cannot travel"):
        remote([value])
    assert remote(1) == ((1,), {})


def test_outputs_and_inputs_that_are_unused_edited_or_repeated(call):
    def gradients(function):
        x, unused = torch.linspace(-1, 1, 6).requires_grad_(), torch.ones(2, requires_grad=True)
        result = function(x * 1, unused, scale=3)
        assert not result["count"].requires_grad
        (result["y"].square() + result["again"]).mul_(2).sum().backward()
        return x.grad, unused.grad

    torch.testing.assert_close(gradients(call(uneven)), gradients(uneven), rtol=0, atol=0)


def test_parameters_get_gradients_just_when_local_ones_would(place):
    place.start(serve_layers)
    remote, local = place.module("f").eval(), layers().eval()
    x = torch.randn(5, 3, requires_grad=True)

    def both(act):
        for module in (remote, local):
            act(module)
        expected = {name: parameter.grad for name, parameter in local.named_parameters()}
        torch.testing.assert_close(remote.gradients(), expected, rtol=0, atol=0)

    def twice(module):
        loss = module(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    both(lambda module: torch.autograd.grad(module(x).sum(), x))
    both(lambda module: module(x).sum().backward(inputs=[x]))
    both(lambda module: module(x.detach()).sum().backward())
    both(twice)
    both(lambda module: module.zero_grad(set_to_none=False))
    both(lambda module: module.zero_grad())
    assert not torch.equal(remote.train()(x), local(x))

    with pytest.raises(shardstep.UsageError, match="create_graph is not supported"):
        torch.autograd.grad(remote(x).sum(), x, create_graph=True)
    loss = remote(x).sum()
    loss.backward()
    with pytest.raises(shardstep.UsageError, match="graph of this call is gone"):
        loss.backward()
    with pytest.raises(shardstep.UsageError, match="cannot be pickled or copied"):
        copy.deepcopy(remote)


def test_a_gradient_without_memory_travels_either_way(call):
    remote, x = call(torch.sgn), torch.ones(3, requires_grad=True)
    remote(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros(3))


class Moody(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.total, self.mood = 0, "training"

    def train(self, mode=True):
        self.mood = "training" if mode else "evaluating"
        return super().train(mode)

    def add_up(self, x):
        self.total = self.total + x
        return self.total + self(x), self.mood


def serve_method():
    shardstep.serve("f", Moody().add_up)


def test_a_method_is_served_with_its_module_and_may_not_keep_a_graph(place):
    place.start(serve_method)
    remote, x = place.module("f"), torch.ones(1, requires_grad=True)
    first, mood = remote.eval().requires_grad_(False)(x)
    assert mood == "evaluating"
    first.backward(retain_graph=True)
    assert remote.gradients() == {"weight": None, "bias": None}
    with pytest.raises(shardstep.RemoteError, match="the argument of an earlier call"):
        remote(x)[0].backward()


def test_a_busy_host_leaves_the_waiting_calls_with_their_caller(place, call, tmp_path):
    remote, value = call(held_back), torch.ones(1 << 20)
    remote(str(tmp_path), value)
    before = place.served.memory("RssAnon")
    futures = [remote.forward_async(str(tmp_path / "go"), value) for _ in range(100)]
    wait_until(lambda: place.served.memory("RssAnon") > before + (24 << 20), "some calls")
    (tmp_path / "go").touch()
    assert all(torch.equal(future.wait(), value) for future in futures)
    assert place.served.memory("RssAnon") < before + (200 << 20)  # Its pool keeps its peak.


def test_a_script_may_end_while_a_daemon_thread_serves(host, place):
    script = (
        "import shardstep, threading;"
        "serve = lambda: shardstep.serve('f', abs, callers=2);"
        "threading.Thread(target=serve, daemon=True).start();"
        "print(shardstep.RemoteModule('f')(-3))"
    )
    assert host.start(sys.executable, "-c", script, **place.variables()).succeeds() == "3\n"


def test_a_compiled_model_may_hold_one(call):
    model = nn.Sequential(nn.Tanh(), call(torch.sin), nn.Tanh())
    x = torch.linspace(-1, 1, 5, requires_grad=True)
    torch.compile(model, backend="aot_eager")(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.tanh().sin().tanh().sum(), x)[0])


def test_many_calls_are_in_flight_and_their_arguments_are_copied(call, tmp_path):
    remote, value = call(held_back), torch.zeros(1000)
    futures = [remote.forward_async(str(tmp_path / "go"), value.add_(1)) for _ in range(3000)]
    assert not futures[0].done()
    (tmp_path / "go").touch()
    wait_until(futures[-1].done, "the last answer")
    assert [int(future.wait()[0]) for future in reversed(futures)] == list(range(3000, 0, -1))


def test_threads_share_one_module(call):
    remote = call(product)

    def gradient(size):
        a = torch.ones(300, 1000, requires_grad=True)
        remote(a, torch.ones(1000, size)).backward()
        return a.grad.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gradient, range(1, 21))) == [[size] for size in range(1, 21)]


def test_graphs_are_freed_and_bounded(place, call):
    remote, x = call(count_graphs, max_graphs=3), torch.ones(2, requires_grad=True)
    with torch.no_grad():
        kept = [remote(x) for _ in range(5)]
        assert remote() == 0
    alive = torch.no_grad()(remote)
    kept = [remote(x) for _ in range(3)]
    with pytest.raises(shardstep.UsageError, match=r"keeps 3 graphs .* max_graphs"):
        remote(x)
    kept[0].sum().backward()
    assert alive() == 2
    del kept[1]
    assert alive() == 1

    model = nn.Sequential(nn.Linear(1, 1), remote)
    with place.optimizer(model, torch.optim.SGD(model.parameters())) as optimizer:
        optimizer.step()
        assert alive() == 0
    with pytest.raises(shardstep.UsageError, match="A step frees it"):
        kept[1].sum().backward()
