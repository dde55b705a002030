"""What a script changes between steps and runs is in its checkpoints, or it is told."""

import copy
import uuid

import pytest
import torch
from torch import nn, optim

import shardstep

MODES = {"fixed": {}, "elastic": {"slots": 2}, "async": {"mode": "async"}}


@pytest.fixture
def wrap(servers):
    job = uuid.uuid4().hex

    def make(model, trained=None, job=job, **settings):
        stock = optim.Adam((trained or model).parameters(), lr=0.01)
        return shardstep.DistributedOptimizer(model, stock, servers=servers, job=job, **settings)

    return make


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def train(model, optimizer, until, before=lambda step: None):
    job = optimizer.job
    steps = [(step, 0) for step in range(job.step, until)]
    for step, slot in job.slots(until) if job.slot_count > 1 else steps:
        before(step)
        optimizer.zero_grad()
        data = torch.Generator().manual_seed(2 * step + slot)
        model(torch.randn(4, 3, generator=data)).exp().mean().backward()
        optimizer.step()


# ---- A second model


@pytest.mark.parametrize("mode", MODES)
def test_a_second_model_does_not_inherit_the_first_unasked(wrap, mode):
    first, second = new_model(), new_model(1)
    with wrap(first, **MODES[mode]) as optimizer:
        train(first, optimizer, 2)
    with pytest.raises(shardstep.UsageError, match=r'to step 2.*own name=.*resume="allow"'):
        wrap(second, **MODES[mode])
    torch.testing.assert_close(second.state_dict(), new_model(1).state_dict(), rtol=0, atol=0)
    for model, settings in ((first, {}), (second, {"resume": "allow"})):
        with wrap(model, **MODES[mode], **settings) as optimizer:
            assert optimizer.job.step == 2


def test_nor_does_one_that_is_reset_or_whose_optimizer_was_only_dropped(wrap):
    model = new_model()
    train(model, wrap(model), 2)
    model[0].reset_parameters()
    with pytest.raises(shardstep.UsageError, match="already trained a model"):
        wrap(model)


def test_a_run_that_failed_is_resumed_by_a_new_model(wrap):
    model = new_model()
    with pytest.raises(KeyError), wrap(model) as optimizer:
        train(model, optimizer, 2)
        raise KeyError
    with wrap(new_model(1)) as optimizer:
        assert optimizer.job.step == 2


def test_one_that_is_built_alike_resumes_only_if_the_script_names_the_job(wrap, monkeypatch, capfd):
    monkeypatch.setenv("SHARDSTEP_JOB", uuid.uuid4().hex)
    for settings in ({}, {"job": None}):
        model = new_model()
        with wrap(model, **settings) as optimizer:
            train(model, optimizer, 2)
    with pytest.raises(shardstep.UsageError, match="already trained a model"):
        wrap(new_model(), job=None)
    with wrap(new_model()) as optimizer:
        assert optimizer.job.step == 2
    assert "this model takes over the weights" in capfd.readouterr().err


# ---- Last edits


LAST_EDITS = {
    "0.weight": lambda model: model.load_state_dict(new_model().state_dict()),
    "1.running_mean": lambda model: model(torch.randn(4, 3)),
    "2.bias": lambda model: model[2].bias.data.zero_(),
}


@pytest.mark.parametrize("name", LAST_EDITS)
def test_close_tells_of_an_edit_that_was_not_pushed(wrap, name, capfd):
    for pushes in (False, True):
        model = new_model()
        with wrap(model, model[0], name=str(pushes)) as optimizer:
            train(model, optimizer, 2)
            LAST_EDITS[name](model)
            if pushes:
                optimizer.job.push_weights()
        assert (f'"{name}" was edited after the last step' in capfd.readouterr().err) != pushes
        with wrap(resumed := new_model(), name=str(pushes), resume="must"):
            assert torch.equal(resumed.state_dict()[name], model.state_dict()[name]) == pushes


@pytest.mark.parametrize("mode", MODES)
def test_close_is_quiet_unless_there_is_an_edit(wrap, mode, capfd):
    for edits in (False, True):
        model = new_model()
        with wrap(model, name=str(edits), **MODES[mode]) as optimizer:
            train(model, optimizer, 2)
            if edits:
                LAST_EDITS["0.weight"](model)
        assert ("warning" in capfd.readouterr().err) == edits


def test_an_edit_of_the_state_that_no_step_has_sent_is_told(wrap):
    model = new_model()
    optimizer = wrap(model)
    train(model, optimizer, 2)
    optimizer.state.clear()
    for call in (optimizer.job.checkpoint, optimizer.close):
        with pytest.warns(UserWarning, match="optimizer.state was edited"):
            call()


def test_a_frozen_teacher_that_follows_its_student_is_told_of_once(wrap, capfd):
    student = new_model()
    both = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student[0])})
    teacher = both["teacher"].requires_grad_(False)
    with wrap(both, student) as optimizer:
        train(student, optimizer, 3, lambda _: teacher.weight.lerp_(student[0].weight.data, 0.1))
        assert capfd.readouterr().err.count('"teacher.weight" has changed') == 1


# ---- Parameter groups


def unfreeze_at_step_2(place, until, adds):
    """`adds` says when a resumed run adds the group: "before" or "after" wrapping, or "never"."""
    model = new_model()
    late = {"params": list(model[0].parameters()), "lr": 0.05}
    stock = optim.Adam(model[2].parameters(), lr=0.01)
    if adds == "before":
        stock.add_param_group(late)
    optimizer = shardstep.DistributedOptimizer(model, stock, resume="allow", **place)
    if adds == "after":
        stock.add_param_group(late)

    def before(step):
        if step == 2:
            optimizer.add_param_group(late)
        if step == 3:
            optimizer.param_groups[1]["lr"] = 0.02

    with optimizer:
        train(model, optimizer, until, before)
    return optimizer.job.digest()


@pytest.mark.parametrize("adds", ["before", "after"])
def test_a_group_that_was_added_on_the_way_gets_its_settings_back(servers, adds):
    whole, split = ({"servers": servers, "job": uuid.uuid4().hex} for _ in range(2))
    unfreeze_at_step_2(split, 1, "never")
    unfreeze_at_step_2(split, 5, "never")
    unfreeze_at_step_2(split, 5, "never")  # A run that takes no step must not lose the group.
    with pytest.raises(shardstep.MismatchError, match=r'parameter group 1, with "0.weight"'):
        unfreeze_at_step_2(split, 8, "never")
    assert unfreeze_at_step_2(split, 8, adds) == unfreeze_at_step_2(whole, 8, "never")


def test_parameters_that_a_resumed_run_leaves_out_are_named(wrap, capfd):
    for until in (1, 2):
        model = new_model()
        with wrap(model, model if until == 1 else model[2], resume="allow") as optimizer:
            train(model, optimizer, until)
            assert len(optimizer.state_dict()["state"]) == (6 if until == 1 else 2)
    assert '"0.weight" was in parameter group 0 and is now in none' in capfd.readouterr().err


# ---- Two optimizers


def test_two_optimizers_of_one_model_resume_each_its_own_part_and_say_if_they_are_apart(
    wrap, capfd
):
    def run(first_until, second_until):
        model = new_model()
        with (
            wrap(model, model[0], name="first", resume="allow") as first,
            wrap(model, model[2], name="second", resume="allow") as second,
        ):
            train(model, first, first_until)
            train(model, second, second_until)
        return [parameter.clone() for parameter in model.parameters()]

    torch.testing.assert_close(run(2, 2), run(2, 2), rtol=0, atol=0)
    run(2, 3)
    assert "of the same script" not in capfd.readouterr().err
    run(2, 3)
    told = capfd.readouterr().err
    assert '/second" resumes at step 3, and job' in told and '/first" of the same script' in told


# ---- Buffers that change size


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 3))
        self.register_buffer("first", None)

    def forward(self, inputs):
        self.seen = torch.cat([self.seen, inputs.detach()])
        self.first = inputs.detach() if self.first is None else self.first
        return inputs - self.seen.mean(0) + self.first


@pytest.mark.parametrize("mode", MODES)
def test_buffers_that_change_size_are_resumed(wrap, mode):
    def run(name, *stops):
        for until in stops:
            model = new_model().append(Growing())
            with wrap(model, name=name, resume="allow", **MODES[mode]) as optimizer:
                train(model, optimizer, until)
        assert len(model[3].seen) == 4 * until
        return model.state_dict()

    torch.testing.assert_close(run("split", 2, 5), run("whole", 5), rtol=0, atol=0)
