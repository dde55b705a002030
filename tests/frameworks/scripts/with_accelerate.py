"""Scripts for Accelerate."""

import accelerate
import pytest
import torch
import torch.distributed as dist

import shardstep
from shardstep.integrations import accelerate as adapter
from tests.frameworks.scripts.regression import MAX_NORM, loss_of, make_loader, make_model

# If DDP is the last to let go of a Gloo group, it joins Gloo's threads while it holds the GIL that
# they may be waiting for.
_kept_groups = []


def make_accelerator(way, **keywords):
    dist.init_process_group(way.backend)
    _kept_groups.append(dist.group.WORLD)
    cls = adapter.Accelerator if way.step_on else accelerate.Accelerator
    return cls(cpu=True, **way.keywords, **keywords)


def clip(accelerator, model, how):
    if how == "value":
        accelerator.clip_grad_value_(model.parameters(), 0.1)
        return torch.zeros(())
    parameters = list(model.parameters())[2 if how == "some" else 0 :]
    return accelerator.clip_grad_norm_(parameters, MAX_NORM, torch.inf if how == "inf" else 2)


def train(way, folder, resume=False, clipping="norm"):
    accelerator = make_accelerator(way, gradient_accumulation_steps=2)
    model = make_model(accelerator.process_index)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    optimizer, model, scheduler, loader, held_out = accelerator.prepare(
        optimizer, model, scheduler, make_loader(60), make_loader(22)
    )
    if resume:
        accelerator.load_state(folder / "epoch-0")
    norms = []
    for epoch in range(1 if resume else 0, 3):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                if accelerator.sync_gradients:
                    norms.append(clip(accelerator, model, clipping))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(folder / f"epoch-{epoch}")
    with torch.no_grad():
        outputs = [accelerator.gather_for_metrics(model(inputs)) for inputs, _ in held_out]
    weights = accelerator.unwrap_model(model).state_dict()
    accelerator.end_training()
    return {"weights": weights, "grad_norm": torch.stack(norms), "outputs": torch.cat(outputs)}


def train_two_models(way, _folder):
    """Each has its own optimizer, and one clip covers both."""
    accelerator = make_accelerator(way)
    models = [make_model(10 * number + accelerator.process_index) for number in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]
    *models, loader = accelerator.prepare(*models, make_loader(48))
    optimizers = accelerator.prepare(*optimizers)
    for inputs, targets in loader:
        accelerator.backward(loss_of(models[0], (inputs, targets + models[1](inputs))))
        accelerator.clip_grad_norm_([p for model in models for p in model.parameters()], MAX_NORM)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    weights = [accelerator.unwrap_model(model).state_dict() for model in models]
    accelerator.end_training()
    return weights


def refusal(function, *arguments):
    with pytest.raises(shardstep.UsageError) as raised:
        function(*arguments)
    return str(raised.value)


def train_without_the_adapter():
    accelerator = accelerate.Accelerator(cpu=True)
    model = make_model(0)
    optimizer = shardstep.DistributedOptimizer(model, torch.optim.Adam(model.parameters()))
    model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader(8))
    accelerator.backward(loss_of(model, next(iter(loader))))
    return refusal(optimizer.step)


def make_mistakes():
    """Returns what each of them raises."""
    refusals = {"one process": refusal(adapter.Accelerator)}
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = adapter.Accelerator(cpu=True)
    model, batch = make_model(0), next(iter(make_loader(4)))
    optimizer = torch.optim.Adam(model[0].parameters())
    refusals["no model"] = refusal(accelerator.prepare, optimizer)
    model = accelerator.prepare(model)
    refusals["no optimizer"] = refusal(accelerator.backward, loss_of(model, batch))
    optimizer = accelerator.prepare(optimizer)
    accelerator.backward(loss_of(model, batch))
    refusals["stray"] = refusal(accelerator.clip_grad_norm_, model.parameters(), 1)
    norm = accelerator.clip_grad_norm_(model[0].parameters(), 1)
    refusals["early norm"] = refusal(norm.item)
    return refusals
