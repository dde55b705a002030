"""The script of the job in version-1/. It must stay one that can resume that job."""

import hashlib

import torch
from torch import nn, optim

import shardstep

WIDTH = 65
"""So that the tied weight is more than one block, and both shards hold a piece of it."""
SAVED_STEP = 5


def make_model(seed):
    torch.manual_seed(seed)
    first, last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    last.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm1d(WIDTH), nn.Tanh(), last, nn.Linear(WIDTH, 2))


def batch(step, rank):
    """From no random generator, whose stream another torch might change."""
    values = torch.arange(6.0 * WIDTH).square().add(7 * step + 3 * rank).sin().view(6, WIDTH)
    return values, values[:, :2].flip(0)


class Tally:
    """State that differs between the ranks."""

    def __init__(self):
        self.seen = torch.zeros((), dtype=torch.int64)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Script:
    def __init__(self, seed, **settings):
        self.model = make_model(seed)
        adam = optim.Adam(self.model.parameters(), lr=0.02)
        self.optimizer = shardstep.DistributedOptimizer(self.model, adam, job="fixture", **settings)
        self.job = self.optimizer.job
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, step_size=3, gamma=0.5)
        self.tally = Tally()
        self.job.register_state("scheduler", self.scheduler)
        self.job.register_state("tally", self.tally)

    def train(self, until):
        while self.job.step < until:
            inputs, targets = batch(self.job.step, self.job.rank)
            self.optimizer.zero_grad()
            nn.functional.mse_loss(self.model(inputs), targets).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.tally.seen += 1 + self.job.rank

    def tensors(self):
        """Copies of the model's and the optimizer's, named as `shardstep-ckpt export` does."""
        tensors = dict(self.model.state_dict())
        states = self.optimizer.state_dict()["state"]
        for index, (name, _) in enumerate(self.model.named_parameters()):
            tensors |= {f"optimizer.{name}.{key}": value for key, value in states[index].items()}
        return {name: tensor.clone() for name, tensor in tensors.items()}


def fingerprints(tensors):
    """Counts as they are, and of all else the dtype, the shape and a hash of the bytes."""

    def fingerprint(name, tensor):
        if name.endswith((".step", ".num_batches_tracked")):
            return int(tensor)
        digest = hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:32]
        return f"{tensor.dtype} {list(tensor.shape)} {digest}"

    return {name: fingerprint(name, tensor) for name, tensor in sorted(tensors.items())}
