"""The training script of the elastic tests, and the same training under DDP."""

import random
import time

import torch
import torch.distributed as dist
from torch import nn, optim

import shardstep
from tests.processes import wait_until

SLOTS = 4
VARIANTS = ["plain", "scaler", "table"]
ENDLESS = 2**40
IDS = torch.arange(-20, 20) * 10**15


class Net(nn.Module):
    def __init__(self, variant):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(8, 96, bias=False),
            nn.BatchNorm1d(96),
            nn.Tanh(),
            nn.Dropout(0.2),
            nn.Linear(96, 96),
            nn.Tanh(),
            nn.Linear(96, 1),
        )
        self.table = shardstep.Embedding("table", 8, lr=0.1) if variant == "table" else None
        self.sparse = nn.Embedding(500, 8, sparse=True) if variant == "table" else None

    def forward(self):
        """The loss on a batch that comes from the generators of torch and of Python."""
        inputs = torch.randn(16, 8) + random.random()
        targets = inputs.sum(1, keepdim=True).sin()
        if self.table is not None:
            inputs = inputs + self.table(IDS[torch.randint(len(IDS), (16,))])
            inputs = inputs + self.sparse(torch.randint(500, (16,)))
        return nn.functional.mse_loss(self.layers(inputs), targets)


def stock_optimizer(model):
    kind = optim.AdamW if model.sparse is None else optim.Adagrad
    return kind(model.parameters(), lr=0.003)


def schedule(optimizer, variant):
    if variant == "scaler":  # This one also moves a beta.
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=10**6, pct_start=1e-5)
    # Each rate is made from the one before, so a step that is missed or doubled shows.
    return optim.lr_scheduler.ExponentialLR(optimizer, 0.995)


def scaler_of(cls, variant):
    return cls("cpu", growth_interval=4, enabled=variant == "scaler")


def overflow(variant, step, slot):
    return float("inf") if variant == "scaler" and step % 7 == 3 and slot == 2 else 1


class Tally:
    """Registered state that each_step updates."""

    def __init__(self):
        self.count = 0

    def add(self, step):
        assert self.count == step
        self.count += 1

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


class Script:
    """One worker. It prints each slot that it begins, and at the end a line of results."""

    def __init__(self, variant="plain", **settings):
        self.variant = variant
        self.model = Net(variant)
        settings = {"slots": SLOTS, "chunk_bytes": 16384} | settings
        self.optimizer = shardstep.DistributedOptimizer(
            self.model, stock_optimizer(self.model), **settings
        )
        self.job = self.optimizer.job
        self.scheduler = schedule(self.optimizer, variant)
        self.scaler = scaler_of(shardstep.GradScaler, variant)
        self.tally = Tally()
        self.job.register_state("tally", self.tally)

    def slots(self, steps):
        return self.job.slots(
            steps, scheduler=self.scheduler, scaler=self.scaler, each_step=self.tally.add
        )

    def compute(self, step, slot, seconds=0):
        print(f"began {step} {slot}")
        self.optimizer.zero_grad()
        loss = self.model() * overflow(self.variant, step, slot)
        time.sleep(seconds / 2)
        self.scaler.scale(loss).backward()
        time.sleep(seconds / 2)
        self.optimizer.clip_grad_norm_(0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def finish(self, steps, seconds=0):
        for step, slot in self.slots(steps):
            self.compute(step, slot, seconds)
        assert self.job.step == self.tally.count == steps
        rows = [] if self.model.table is None else self.model.table(IDS).flatten().tolist()
        rate, scale = self.scheduler.get_last_lr(), self.scaler.get_scale()
        self.optimizer.close()
        print("result:", self.job.digest(), hash(tuple(rows)), rate, scale)


def train(steps, variant="plain", seconds=0, gate=None, out=None, **settings):
    script = Script(variant, **settings)
    print("attached")
    if gate is not None:
        wait_until(gate.exists, "the gate to open")
    script.finish(steps, seconds)
    if out is not None:
        seeds = [[script.job.slot_seed(t, slot) for slot in range(SLOTS)] for t in range(steps)]
        torch.save((script.model.state_dict(), script.scaler.get_scale(), seeds), out)


def train_until_told(folder, variant="plain", seconds=0.01, **settings):
    """Trains until there is a file "rest", and then goes on to the step in a file "last"."""
    script = Script(variant, **settings)
    for step, slot in script.slots(ENDLESS):
        if (folder / "rest").exists():
            break
        script.compute(step, slot, seconds)
    print("resting at", script.job.step)
    wait_until((folder / "last").exists, "the last step")
    script.finish(int((folder / "last").read_text()))


def stop_at(place, how, steps, **settings):
    """Trains, and calls `how` on reaching the (step, slot) `place` with its gradient pushed."""
    script = Script(**settings)
    with script.optimizer:
        for step, slot in script.slots(steps):
            if (step, slot) == place:
                (script.model() * 100).backward()
                print("reached the place")
                if how() == "break":
                    break
            script.compute(step, slot)
        script.finish(steps)


def train_with_ddp(rank, variant, seeds, store, out):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=SLOTS)
    model = Net(variant)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = stock_optimizer(model)
    scheduler, scaler = schedule(optimizer, variant), scaler_of(torch.amp.GradScaler, variant)
    for step, of_slot in enumerate(seeds):
        torch.manual_seed(of_slot[rank])
        random.seed(of_slot[rank])
        optimizer.zero_grad()
        scaler.scale(wrapped() * overflow(variant, step, rank)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        assert step > 0 or norm > 0.5, "the clipping does nothing"
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    if rank == 0:
        torch.save((model.state_dict(), scaler.get_scale()), out)
    dist.barrier()
    dist.destroy_process_group()
