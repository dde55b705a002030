"""Training loops that must end the same under DDP and under Shardstep.

cases.cc has those that LibTorch can express, under the same names.
"""

import contextlib
import copy
import functools
import io

import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

STEPS = range(20)
LONG = range(50)
CASES = {}
TOLERANCES = {}


def case(function=None, *, roundoff=None):
    """Registers a case. Its bound is 1e-5, or four times the `roundoff` of a 16-bit type.

    DDP rounds each averaged gradient to that type and Shardstep does not, so a weight may land on
    either side of a rounding boundary (two units of roundoff), and the gradients that follow
    differ by as much again.
    """
    if function is None:
        return functools.partial(case, roundoff=roundoff)
    CASES[function.__name__] = function
    TOLERANCES[function.__name__] = 4 * roundoff if roundoff else 1e-5
    return function


def sgd(parameters):
    return optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def begin(run, make_optimizer=sgd, **settings):
    model = run.new_net()
    return run.start(model, make_optimizer(model.parameters()), **settings)


def adam(parameters):
    return optim.Adam(parameters, lr=1e-3, weight_decay=0.01)


# ---- Optimizers


@case
def sgd_nesterov(run):
    run.train(begin(run, lambda p: optim.SGD(p, lr=0.02, momentum=0.9, nesterov=True)), LONG)


@case
def adam_with_l2(run):
    run.train(begin(run, adam), LONG)


@case
def adamw_amsgrad(run):
    run.train(begin(run, lambda p: optim.AdamW(p, lr=1e-3, amsgrad=True)), LONG)


@case
def adagrad(run):
    settings = {"lr": 0.02, "lr_decay": 0.01, "initial_accumulator_value": 0.1}
    run.train(begin(run, lambda p: optim.Adagrad(p, **settings)), LONG)


@case
def rmsprop(run):
    settings = {"lr": 1e-4, "eps": 1e-2, "momentum": 0.5, "centered": True}
    run.train(begin(run, lambda p: optim.RMSprop(p, **settings)), LONG)


@case
def fused_and_maximize(run):
    run.train(begin(run, lambda p: optim.Adam(p, lr=1e-4, maximize=True, fused=True)), STEPS)


@case
def parameter_groups(run):
    model = run.new_net()
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices}, {"params": others, "lr": 0.01, "momentum": 0, "name": "rest"}]
    run.train(run.start(model, optim.SGD(groups, lr=0.05, momentum=0.5, dampening=0.1)), STEPS)


@case
def added_parameter_group(run):
    model = run.new_net()
    early = [p for name, p in model.named_parameters() if not name.startswith("head")]
    optimizer = run.start(model, adam(early))
    run.train(optimizer, STEPS[:10], after_step=model.zero_grad)
    optimizer.add_param_group({"params": model.head.parameters(), "lr": 2e-3})
    run.train(optimizer, STEPS[10:])


@case
def closure(run):
    optimizer = begin(run)

    def compute(step):
        optimizer.zero_grad()
        loss = run.loss(step)
        loss.backward()
        return loss

    for step in STEPS:
        assert optimizer.step(functools.partial(compute, step)) > 0


@case
def two_optimizers(run):
    model = run.new_net()
    body = [p for name, p in model.named_parameters() if not name.startswith("head")]
    optimizers = run.start(model, sgd(body), adam(model.head.parameters()))
    for step in STEPS:
        model.zero_grad()
        run.loss(step).backward()
        for optimizer in optimizers:
            optimizer.step()


@case
def alternating_like_a_gan(run):
    """Each backward also fills the other optimizer's gradients, which zero_grad() must void."""
    model = run.new_net()
    body = [p for name, p in model.named_parameters() if not name.startswith("head")]
    optimizers = run.start(model, sgd(body), sgd(model.head.parameters()))
    for step in STEPS:
        for turn, optimizer in enumerate(optimizers):
            model.zero_grad(set_to_none=step % 2 == 0)
            run.loss(2 * step + turn).backward()
            optimizer.step()


# ---- Schedulers and saved state


@case
def step_scheduler(run):
    optimizer = begin(run)
    run.train(optimizer, STEPS, after_step=optim.lr_scheduler.StepLR(optimizer, 5, 0.5).step)


@case
def one_cycle_on_the_wrapped_optimizer(run):
    model = run.new_net()
    stock = adam(model.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(stock, max_lr=2e-3, total_steps=len(STEPS) + 1)
    run.train(run.start(model, stock), STEPS, after_step=scheduler.step)


@case
def reloaded_state(run):
    """Goes back to an earlier state. The scheduler must still reach the rate afterwards."""
    optimizer = begin(run, adam)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 4, 0.7)
    run.train(optimizer, STEPS[:5], after_step=scheduler.step)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    run.train(optimizer, STEPS[5:10], after_step=scheduler.step)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    run.train(optimizer, STEPS[10:], after_step=scheduler.step)


@case
def state_carried_into_a_new_job(run):
    optimizer = begin(run, adam)
    run.train(optimizer, STEPS[:10])
    model = copy.deepcopy(run.model)
    stock = adam(model.parameters())
    stock.load_state_dict(optimizer.state_dict())
    run.train(run.start(model, stock), STEPS[10:])


@case
def pushed_weights(run):
    optimizer = begin(run)
    run.train(optimizer, STEPS[:10])
    with torch.no_grad():
        run.model.head.weight.mul_(0.5 + run.rank)
    run.push_weights()
    run.train(optimizer, STEPS[10:])


# ---- Which parameters have a gradient


@case
def unfrozen_later(run):
    model = run.new_net()
    model.inner.requires_grad_(False)
    optimizer = run.start(model, adam(model.parameters()))
    run.train(optimizer, STEPS[:10])
    model.inner.requires_grad_(True)
    run.rewrap()
    run.train(optimizer, STEPS[10:])


@case
def frozen_and_local(run):
    model = run.new_net(seed=0)
    model.inner.requires_grad_(False)
    run.train(run.start(model, adam(model.parameters()), local_frozen=True), STEPS)


@case
def unused_on_some_ranks_or_all(run):
    optimizer = begin(run, adam, find_unused_parameters=True)
    for step in STEPS:
        run.train(optimizer, [step], use_branch=step % (run.world_size + 1) == run.rank)


@case
def unused_but_zeroed(run):
    """A gradient of zeros is stepped, with its decay and momentum. One that is None is not."""
    optimizer = begin(run, find_unused_parameters=True)
    for step in STEPS:
        optimizer.zero_grad(set_to_none=False)
        run.loss(step, use_branch=step % 3 == 1).backward()
        optimizer.step()


@case
def uneven_inputs(run):
    model = run.new_net()
    model.norm.eval()  # Inside join(), DDP takes buffers from the highest rank and not the lowest.
    del model.positives
    model.positives = 0
    optimizer = run.start(model, sgd(model.parameters()))
    with run.uneven_inputs():
        run.train(optimizer, STEPS[: len(STEPS) - 6 * run.rank])


@case
def weighted_by_samples(run):
    optimizer = begin(run)
    for step in STEPS:
        count = 2 + (step + 3 * run.rank) % 7
        optimizer.zero_grad()
        errors = run.net(run.inputs[step, :count]) - run.targets[step, :count]
        run.step_on_sum(errors.square().mean(1).sum(), count)


# ---- Shapes of the loop


def accumulate(run, hold):
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        for part in range(3):
            with run.no_sync() if hold and part < 2 else contextlib.nullcontext():
                (run.loss(3 * step + part) / 3).backward()
        optimizer.step()


@case
def accumulation(run):
    accumulate(run, hold=False)


@case
def accumulation_with_no_sync(run):
    accumulate(run, hold=True)


def never_zero(run, max_norm):
    optimizer = begin(run, lambda p: optim.SGD(p, lr=0.01))
    for step in STEPS:
        run.loss(step).backward()
        if max_norm:
            run.clip(max_norm)
        optimizer.step()


@case
def never_zeroed(run):
    never_zero(run, max_norm=None)


@case
def never_zeroed_and_clipped(run):
    never_zero(run, max_norm=1.0)


@case
def two_forwards_one_backward(run):
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        ((run.loss(2 * step) + run.loss(2 * step + 1)) / 2).backward()
        optimizer.step()


@case
def reentrant_checkpointing(run):
    run.train(begin(run), STEPS, around_middle=functools.partial(checkpoint, use_reentrant=True))


@case
def non_reentrant_checkpointing(run):
    run.train(begin(run), STEPS, around_middle=functools.partial(checkpoint, use_reentrant=False))


@case
def compiled(run):
    run.train(begin(run, compiled=True), STEPS)


@case
def data_loader_workers(run):
    optimizer = begin(run)
    data = torch.utils.data.TensorDataset(run.inputs[:10].cpu(), run.targets[:10].cpu())
    loader = torch.utils.data.DataLoader(data, None, num_workers=2, multiprocessing_context="fork")
    for _epoch in range(2):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(
                run.net(inputs.to(run.device)), targets.to(run.device)
            ).backward()
            optimizer.step()


# ---- Tensors


@case
def channels_last(run):
    model = run.new_net().to(memory_format=torch.channels_last)
    run.train(run.start(model, adam(model.parameters())), STEPS)
    assert not model.conv.weight.is_contiguous()


@case
def rebound_buffer_that_feeds_forward(run):
    def recentre(module, arguments):
        module.centre = 0.5 * module.centre + arguments[0].mean(0)
        return (arguments[0] - module.centre,)

    model = run.new_net()
    model.register_buffer("centre", torch.randn(2, 6, 6).to(run.device))
    model.register_forward_pre_hook(recentre)
    run.train(run.start(model, sgd(model.parameters())), STEPS)


def low_precision(run, dtype):
    optimizer = run.start_low_precision(run.new_net().to(dtype), sgd)
    run.train(optimizer, STEPS, dtype=dtype)


@case(roundoff=2**-8)
def bfloat16_parameters(run):
    low_precision(run, torch.bfloat16)


@case(roundoff=2**-11)
def float16_parameters(run):
    low_precision(run, torch.float16)


@case(roundoff=2**-8)
def autocast(run):
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        with torch.autocast(run.device, torch.bfloat16):
            loss = run.loss(step)
        loss.backward()
        optimizer.step()


# ---- Working on the averaged gradient


@case
def clipping(run):
    optimizer, norms = begin(run), []
    run.train(optimizer, STEPS, lambda: run.clip(0.8), lambda: norms.append(run.grad_norm()))
    run.observed["norms"] = torch.tensor(norms)


@case
def stock_tool_after_averaging(run):
    def clip_values():
        run.average_gradients()
        nn.utils.clip_grad_value_(run.model.parameters(), 0.02)

    optimizer = begin(run, find_unused_parameters=True)
    run.train(optimizer, STEPS, before_step=clip_values, use_branch=run.rank == 1)


def scaled(run, edit_gradients):
    """The last rank alone overflows, at two of the steps."""
    optimizer, scales = begin(run), []
    scaler = run.grad_scaler(init_scale=1024.0, growth_interval=4)
    for step in STEPS:
        optimizer.zero_grad()
        overflows = step in (3, 11) and run.rank == run.world_size - 1
        scaler.scale(run.loss(step) * (1e38 if overflows else 1)).backward()
        edit_gradients(lambda: scaler.unscale_(optimizer))
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    run.observed["scales"] = torch.tensor(scales)


@case
def grad_scaler(run):
    scaled(run, lambda unscale: None)


@case
def grad_scaler_and_clipping(run):
    def edit(unscale):
        unscale()
        run.clip(0.8)

    scaled(run, edit)


@case
def grad_scaler_and_stock_clipping(run):
    def edit(unscale):
        run.average_gradients()
        unscale()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.8)

    scaled(run, edit)


@case
def grad_scaler_and_clipping_that_hides_the_overflow(run):
    def edit(unscale):
        run.average_gradients()
        unscale()
        for parameter in run.model.parameters():
            parameter.grad.nan_to_num_().clamp_(-0.05, 0.05)

    scaled(run, edit)
