"""What would differ from DDP raises an error that names the way out, and loses nothing."""

import contextlib
import copy

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.worker.training import backward, refused, train

GRADIENT_EDITS = {
    "stock clipping": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e-3),
    "stock clipping that does not bite": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e9),
    "through .data": lambda m: m.weight.grad.data.mul_(0.5),
    "rebinding": lambda m: setattr(m.weight, "grad", m.weight.grad.sign()),
}


@pytest.mark.parametrize("steps_before", [0, 7])
@pytest.mark.parametrize("edit", GRADIENT_EDITS)
def test_an_edited_gradient_is_refused_and_the_job_goes_on(wrap, model, edit, steps_before):
    with wrap(model) as optimizer:
        train(model, optimizer, steps_before)
        optimizer.zero_grad()
        backward(model)
        GRADIENT_EDITS[edit](model)
        with refused(r'"weight" was edited.*clip_grad_norm_.*average_gradients'):
            optimizer.step()
        train(model, optimizer)
        assert optimizer.job.step == steps_before + 1


@pytest.mark.parametrize("steps_before", [0, 100])
@pytest.mark.parametrize("target", ["gradient", "weight"])
def test_one_element_edited_through_data_is_caught_at_first_and_now_and_then(
    wrap, model, target, steps_before
):
    with wrap(model) as optimizer:
        train(model, optimizer, steps_before)
        backward(model)
        (model.weight if target == "weight" else model.weight.grad).data[3, 33] += 1
        with refused("was edited"):
            optimizer.step()


WEIGHT_EDITS = {
    "load_state_dict": lambda m: m.load_state_dict(nn.Linear(100, 50).state_dict()),
    "clamping through .data": lambda m: m.weight.data.clamp_(-0.01, 0.01),
    "rebinding .data": lambda m: setattr(m.weight, "data", torch.ones(50, 100)),
}


@pytest.mark.parametrize("edit", WEIGHT_EDITS)
def test_edited_weights_are_refused_until_they_are_pushed(wrap, model, edit):
    with wrap(model, optim.SGD(model.parameters(), lr=0)) as optimizer:
        train(model, optimizer, 7)
        WEIGHT_EDITS[edit](model)
        edited = model.weight.clone()
        with refused(r'"weight" was edited.*push_weights'):
            train(model, optimizer)
        optimizer.job.push_weights()
        train(model, optimizer)
        assert torch.equal(model.weight, edited)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_are_swapped_out_and_back_are_no_edit(wrap, model, dtype):
    with wrap(model.to(dtype)) as optimizer:
        train(model, optimizer)
        kept = copy.deepcopy(model.state_dict())
        WEIGHT_EDITS["load_state_dict"](model)
        model.load_state_dict(kept)
        train(model, optimizer)
        assert optimizer.job.step == 2


def test_an_edit_between_two_backward_passes_is_refused(wrap, model):
    with wrap(model) as optimizer:
        backward(model)
        GRADIENT_EDITS["stock clipping"](model)
        backward(model)
        with refused("was edited after backward"):
            optimizer.step()
        model.zero_grad()
        backward(model)
        optimizer.step()


def test_a_repeated_edit_of_one_row_is_caught_before_the_next_full_hash(wrap, model):
    with wrap(model) as optimizer:
        train(model, optimizer, 5)
        with refused("was edited"):
            for _ in range(60):
                model.weight.data[3].mul_(0.9)
                train(model, optimizer)


def test_a_parameter_that_a_plain_optimizer_trains_is_refused(wrap, model):
    plain = optim.SGD([model.weight], lr=0.1)
    with wrap(model, optim.SGD([model.bias], lr=0.1)) as optimizer:
        train(model, optimizer, 2)
        plain.step()
        with refused('"weight" has a gradient.*not by a DistributedOptimizer'):
            train(model, optimizer)


def test_two_parameters_in_one_memory_are_refused(wrap, model):
    model.transposed = nn.Parameter(model.weight.detach().t())
    with refused('"weight" and "transposed" are two parameters in the same memory'):
        wrap(model)


def test_an_ignored_parameter_needs_a_plain_optimizer(wrap, model):
    model._ddp_params_and_buffers_to_ignore = ["bias"]
    with refused('"bias" is in _ddp_params_and_buffers_to_ignore.*plain optimizer'):
        wrap(model)
    plain, first = optim.SGD([model.bias], lr=0.1), model.bias.clone()
    with wrap(model, optim.SGD([model.weight], lr=0.1)) as optimizer:
        for _ in range(2):
            train(model, optimizer)
            plain.step()
    assert not torch.equal(model.bias, first)


def test_an_edit_among_gradients_that_share_memory_is_still_refused(wrap):
    halves = nn.ParameterList([torch.zeros(5000), torch.zeros(5000)])
    with wrap(halves) as optimizer:
        for step in range(4):  # By then only the version count can tell.
            optimizer.zero_grad()
            for part in range(2):
                torch.cat(list(halves)).exp().sum().backward()
                if (step, part) == (3, 0):
                    halves[0].grad[1234] = 0
            with refused("was edited") if step == 3 else contextlib.nullcontext():
                optimizer.step()


REPLACEMENTS = {
    "assign": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "layer": lambda m: m.__setitem__(0, nn.Linear(100, 50)),
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(m[0].weight.clone())),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_replaced_parameter_is_refused(wrap, model, how, capfd):
    whole = nn.Sequential(model)
    with wrap(whole) as optimizer:
        train(model, optimizer)
        REPLACEMENTS[how](whole)
        for call in (optimizer.step, optimizer.job.push_weights, optimizer.job.checkpoint):
            with refused('"0.weight" was replaced'):
                call()
    assert '"0.weight" was replaced after the last step' in capfd.readouterr().err


def test_a_last_layer_that_is_popped_and_appended_is_refused(wrap, model):
    whole = nn.Sequential(model, nn.Linear(50, 2))
    with wrap(whole) as optimizer:
        whole.pop(1)
        train(model, optimizer)
        whole.append(nn.Linear(50, 3))
        with refused('"1.weight" was replaced'):
            optimizer.step()


def test_a_layer_may_be_wrapped_or_removed(wrap, model):
    whole = nn.ModuleList([model, nn.Linear(2, 2)])
    with wrap(whole) as optimizer:
        whole[0] = nn.Sequential(model)
        train(model, optimizer)
        whole[1] = nn.Identity()
        train(model, optimizer)
        assert optimizer.job.step == 2


def test_a_second_optimizer_without_a_name_is_told_to_take_one(wrap, model):
    with wrap(model, job="twice"), refused("its own name="):
        wrap(nn.Linear(1, 1), job="twice")


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_gradient_skips_the_step_aloud(wrap, model, poison, capfd):
    with wrap(model) as optimizer:
        train(model, optimizer)
        before = (optimizer.job.digest(), optimizer.state_dict()["state"])
        optimizer.zero_grad()
        (model.weight.sum() + model.bias[7] * poison).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        assert (optimizer.job.skipped, optimizer.job.step) == (True, 2)
        assert optimizer.job.grad_norm == float("inf")
        assert 'the gradient of "bias" on rank 0 is not finite' in capfd.readouterr().err
        assert optimizer.job.digest() == before[0]
        torch.testing.assert_close(optimizer.state_dict()["state"], before[1], rtol=0, atol=0)
        train(model, optimizer)
        assert not optimizer.job.skipped
        assert model.bias.isfinite().all()


def test_a_stock_grad_scaler_is_refused_unless_it_is_disabled(wrap, model):
    with wrap(model) as optimizer:
        backward(model)
        torch.amp.GradScaler("cpu", enabled=False).step(optimizer)
        assert optimizer.job.step == 1
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model.bias.sum() * float("inf")).backward()
        with refused(r"Use shardstep\.GradScaler"):
            scaler.step(optimizer)


def test_clipping_between_backward_passes_is_refused(wrap, model):
    with wrap(model) as optimizer:
        backward(model)
        optimizer.clip_grad_norm_(1.0)
        backward(model)
        with refused("after the last backward"):
            optimizer.step()


def test_a_parameter_that_changes_shape_is_refused(wrap, model):
    with wrap(model) as optimizer:
        bias, model.bias.data = model.bias.data, torch.zeros(4)
        with refused('"bias".*resize the model before'):
            optimizer.step()
        model.bias.data = bias


def test_local_frozen_tensors_stay_off_the_servers_and_cannot_be_trained(host, wrap):
    small = host.cluster(1, "--memory", "1MiB")
    model = nn.Sequential(nn.Linear(100, 10000).requires_grad_(False), nn.Linear(10000, 1))
    with pytest.raises(shardstep.UnavailableError, match="free"):
        wrap(model, servers=small)
    with wrap(model, servers=small, local_frozen=True) as optimizer:
        model(torch.ones(100)).backward()
        optimizer.step()
        model.requires_grad_(True)
        model(torch.ones(100)).backward()
        with refused(r'"0.weight".*local_frozen off'):
            optimizer.step()


def test_a_compiled_model_keeps_its_plain_names(wrap, model):
    with wrap(torch.compile(model)) as optimizer, refused('^"weight" was edited'):
        model.weight.data.zero_()
        optimizer.step()


def test_ctrl_c_stays_a_keyboard_interrupt_while_an_error_is_being_raised(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("shardstep._errors.type_for", interrupted)
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(KeyboardInterrupt):
        shardstep.rank()
