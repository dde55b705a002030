"""DistributedOptimizer as a torch optimizer: hooks, gradients, state and lifetime."""

import gc
import os
import pickle
import weakref

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.worker.training import backward, refused, train


def test_a_model_that_holds_its_optimizer_is_freed(wrap):
    model = nn.BatchNorm1d(2)
    model.optimizer = wrap(model)
    model.optimizer.close()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_hooks_run_whichever_optimizer_they_are_put_on(wrap, model):
    stock, calls = optim.SGD(model.parameters()), []
    stock.register_step_post_hook(lambda *_: calls.append("step"))
    with wrap(model, stock) as optimizer:
        optimizer.register_state_dict_post_hook(lambda *_: calls.append("state"))
        train(model, optimizer)
        optimizer.state_dict()
    assert calls == ["step", "state"]


def test_a_batch_given_up_after_clipping_leaves_no_trace(wrap, model):
    with wrap(model) as optimizer:
        backward(model)
        optimizer.clip_grad_norm_(1.0)
        model.zero_grad()
        backward(model)
        optimizer.step()
        assert optimizer.job.grad_norm is None


def test_a_gradient_dropped_or_set_by_hand_is_taken_as_it_is(wrap, model):
    with wrap(model, optim.SGD(model.parameters(), lr=1)) as optimizer:
        weight, bias = model.weight.clone(), model.bias.clone()
        backward(model)
        model.weight.grad = None
        optimizer.step()
        assert torch.equal(model.weight, weight)
        assert torch.equal(model.bias, bias - model.bias.grad)

        optimizer.zero_grad()
        (model.weight.grad,) = torch.autograd.grad(model.weight.sum(), [model.weight])
        optimizer.step()
        assert torch.equal(model.weight, weight - 1)


def test_step_leaves_the_gradient_as_it_was_and_spoils_old_graphs(wrap, model):
    with wrap(model) as optimizer:
        loss = model.weight.square().sum()
        loss.backward(retain_graph=True)
        gradient = model.weight.grad.clone()
        optimizer.step()
        assert torch.equal(model.weight.grad, gradient)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("through", ["wrapper", "wrapped"])
def test_either_optimizer_loads_and_saves_and_either_is_scheduled(wrap, model, through):
    stock = optim.Adam(model.parameters(), lr=0.1)
    with wrap(model, stock) as optimizer:
        train(model, optimizer, 2)
        used = optimizer if through == "wrapper" else stock
        saved = used.state_dict()
        train(model, optimizer)
        used.load_state_dict(saved)
        assert used.state_dict()["state"][0]["step"] == 2
        assert optimizer.param_groups is stock.param_groups
        used.param_groups[0]["lr"] = 0
        digest = optimizer.job.digest()
        train(model, optimizer)
        assert optimizer.job.digest() == digest
        with refused("on the DistributedOptimizer"):
            stock.step()


def test_the_state_of_a_bfloat16_model_stays_float32(wrap, model):
    with wrap(model.bfloat16(), optim.Adam(model.parameters())) as optimizer:
        train(model, optimizer, 3)
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        assert saved["state"][0]["exp_avg"].dtype == torch.float32
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_another_models_state_is_refused(wrap, model):
    other = nn.Linear(50, 100)
    with wrap(model) as optimizer, refused(r"\[50, 100\].*\[100, 50\]"):
        state = {"state": {0: {"momentum_buffer": other.weight}}}
        optimizer.load_state_dict(optimizer.state_dict() | state)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_fork_is_refused_and_the_parent_goes_on(wrap, model):
    with wrap(model) as optimizer:
        if (child := os.fork()) == 0:
            try:
                optimizer.step()
            except shardstep.UsageError as error:
                os._exit(7 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        train(model, optimizer)
        with refused("cannot be pickled"):
            pickle.dumps(optimizer)


def test_after_close_the_model_is_free_and_the_optimizer_says_why_it_is_not(wrap, model):
    optimizer = wrap(model)
    optimizer.close()
    optimizer.close()
    backward(model)
    for call in (optimizer.step, optimizer.state_dict):
        with refused("close"):
            call()
