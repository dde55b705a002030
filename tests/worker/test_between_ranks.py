"""What takes two ranks to go wrong."""

import contextlib
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shardstep
from tests.processes import reserved_port


def wrap(model, **settings):
    return shardstep.DistributedOptimizer(model, optim.SGD(model.parameters(), lr=0.1), **settings)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def wrap_a_ddp_model():
    with pytest.raises(shardstep.UsageError, match="Pass the plain model"):
        wrap(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)))


def wrap_in_ddp_afterwards():
    model = nn.Linear(2, 2)
    with wrap(model) as optimizer, pytest.raises(shardstep.UsageError, match="Leave that wrap out"):
        step(nn.parallel.DistributedDataParallel(model), optimizer)


def resize_a_buffer_differently():
    model = nn.Linear(2, 2)
    model.register_buffer("cache", torch.zeros(0))
    with wrap(model) as optimizer:
        model.cache = torch.zeros(1 + dist.get_rank())
        error = pytest.raises(shardstep.MismatchError, match=r'"cache".*not alike on every rank')
        with error if dist.get_rank() else contextlib.nullcontext():
            step(model, optimizer)
        model.cache = torch.zeros(1)


def differ_in_a_local_tensor():
    torch.manual_seed(dist.get_rank())
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    with pytest.raises(shardstep.MismatchError, match=r'"weight" is frozen and local.*hash'):
        wrap(model, local_frozen=True)


def make_different_calls():
    optimizer = wrap(nn.Linear(2, 2))
    pattern = r"rank 0 called push_weights\(\) where rank 1 called step\(\)"
    with pytest.raises(shardstep.MismatchError, match=pattern):
        optimizer.step() if dist.get_rank() else optimizer.job.push_weights()


def raise_on_one_rank():
    model = nn.Linear(2, 2)
    expected = shardstep.PeerLostError if dist.get_rank() == 0 else ValueError
    with pytest.raises(expected, match="bad batch"), wrap(model) as optimizer:
        if dist.get_rank() == 1:
            raise ValueError("bad batch")
        step(model, optimizer)


def read_the_state_on_one_rank():
    model = nn.Linear(2, 2)
    with shardstep.DistributedOptimizer(model, optim.Adam(model.parameters())) as optimizer:
        for number in range(1, 4):
            step(model, optimizer)
            if dist.get_rank() == 1:
                assert optimizer.state_dict()["state"][0]["step"] == number


def join_with_two_optimizers():
    first, second = (wrap(nn.Linear(2, 2), name=name) for name in "ab")
    with pytest.raises(shardstep.UsageError, match="two optimizers"):
        first.job.join()
    second.close()
    first.job.join()
    first.close()


def let_rank_0_run_out_first():
    model = nn.Linear(2, 2)
    model.register_buffer("author", torch.tensor(-1))
    with wrap(model) as optimizer:
        for _ in range(2 + 3 * dist.get_rank()):
            model.author.fill_(dist.get_rank())
            step(model, optimizer)
            assert model.author == (0 if optimizer.job.step <= 2 else 1)
    assert (optimizer.job.step, model.author) == (5, 1)
    digests = [None, None]
    dist.all_gather_object(digests, optimizer.job.digest())
    assert digests[0] == digests[1]


@pytest.mark.parametrize(
    "scenario",
    [
        wrap_a_ddp_model,
        wrap_in_ddp_afterwards,
        resize_a_buffer_differently,
        differ_in_a_local_tensor,
        make_different_calls,
        raise_on_one_rank,
        read_the_state_on_one_rank,
        join_with_two_optimizers,
        let_rank_0_run_out_first,
    ],
)
def test_two_ranks_that(pair, scenario):
    assert pair.run(scenario) == [None, None]


def backward(model):
    model(torch.ones(2)).sum().backward()


DISCARDS = {
    "skipping the step": lambda m, o: (o.zero_grad(), backward(m)),
    "skipping it through the model": lambda m, o: (m.zero_grad(), backward(m)),
    "stepping without gradients": lambda m, o: o.zero_grad(),
    "zeroing all": lambda m, o: m.zero_grad(set_to_none=False),
    "dropping one": lambda m, o: setattr(m.bias, "grad", None),
}


def discard_gradients(how):
    model = nn.Linear(2, 2)
    optimizer = wrap(model)
    backward(model)
    DISCARDS[how](model, optimizer)  # On every rank, which is fine.
    optimizer.step()

    optimizer.zero_grad()
    if dist.get_rank() == 1:
        with optimizer.no_sync():
            backward(model)
    step(model, optimizer)

    optimizer.zero_grad()
    backward(model)
    if dist.get_rank() == 1:
        DISCARDS[how](model, optimizer)
    with pytest.raises(
        shardstep.MismatchError, match=r"step 2, rank 1 has disc.*average_gradients"
    ):
        optimizer.step()


@pytest.mark.parametrize("how", DISCARDS)
def test_one_rank_alone_may_not_discard_gradients(ranks, how):
    ranks.run(discard_gradients, how)


def script(host, servers, name, **variables):
    """Runs this file's function `name` as a program, on two ranks."""
    code = f"from {__name__} import {name}; {name}()"
    place = {"SHARDSTEP_SERVERS": servers, "SHARDSTEP_JOB": name}
    return host.workers(2, sys.executable, "-u", "-c", code, **place, **variables)


def wait_for_a_busy_rank():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = nn.Linear(2, 2)
    dist.init_process_group("gloo")  # So that the short timeout does not cover the imports.
    stock = optim.SGD(model.parameters())
    dist.barrier()
    optimizer = shardstep.DistributedOptimizer(model, stock, timeout=2)
    if shardstep.rank() == 1:
        time.sleep(1000)

    def save(*_):
        with pytest.raises(shardstep.UsageError, match="signal handler"):
            optimizer.state_dict()
        print("the handler was refused")

    signal.signal(signal.SIGUSR1, save)
    step(model, optimizer)


def test_a_wait_for_a_live_rank_is_told_outlasts_the_timeout_and_yields_to_ctrl_c(host, servers):
    with reserved_port() as port:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        waiting, _ = script(host, servers, "wait_for_a_busy_rank", **group)
        waiting.expect(r"rank 0 has waited .* rank 1 is alive and has not called step\(\) yet")
    time.sleep(3)  # Longer than the timeout: the thing under test, and no wait for a condition.
    waiting.signal(signal.SIGUSR1)
    waiting.expect("the handler was refused")
    waiting.signal(signal.SIGINT)
    waiting.fails(-signal.SIGINT, "KeyboardInterrupt")


def fail_under_torchs_excepthook():
    model = nn.Linear(2, 2)
    optimizer = wrap(model)
    with contextlib.suppress(shardstep.UsageError):
        optimizer.clip_grad_norm_(-2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    optimizer.clip_grad_norm_(-1)


def test_an_uncaught_error_is_printed_and_has_its_code_whatever_hooks_come_later(host, servers):
    for process in script(host, servers, "fail_under_torchs_excepthook", GLOO_SOCKET_IFNAME="lo"):
        process.fails(64, "[rank0]: shardstep.UsageError: max_norm is -1")


def leave_early_without_close():
    model = nn.Linear(2, 2)
    optimizer = wrap(model)
    for _ in range(5 - 2 * shardstep.rank()):
        step(model, optimizer)


def test_merely_exiting_is_a_failure_for_the_others(host, servers):
    longer, shorter = script(host, servers, "leave_early_without_close")
    shorter.succeeds()
    longer.fails(75, "shardstep.PeerLostError", "rank 1 exited without calling close()")


def all_forget_to_close():
    model = nn.Linear(2, 1_000_000)
    optimizer = wrap(model)
    step(model, optimizer)


def test_ranks_that_all_exit_after_the_same_step_lose_nothing(host, servers):
    for process in script(host, servers, "all_forget_to_close"):
        process.succeeds()


def die_and_leave_a_forked_child():
    model = nn.Linear(2, 2)
    optimizer = wrap(model, timeout=10**6)
    step(model, optimizer)
    if shardstep.rank() == 1:
        if child := os.fork():
            print("child", child)
        else:
            time.sleep(1000)
        os._exit(1)
    step(model, optimizer)


def test_a_forked_child_does_not_hide_its_parents_death(host, servers):
    survivor, parent = script(host, servers, "die_and_leave_a_forked_child")
    host.callback(os.kill, int(parent.expect(r"child (\d+)\n")[1]), signal.SIGKILL)
    survivor.fails(75, "rank 1 disconnected")
