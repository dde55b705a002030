"""The scripts of the jobs in first-release/. They must stay ones that can resume those jobs."""

import torch
from torch import nn, optim

import shardstep
from tests.checkpoints.version_1_job import Tally

SAVED_STEP, LAST_STEP = 5, 9
TABLE_IDS = (torch.arange(12) - 6) * 10**15


def example(number):
    """From no random generator, whose stream another torch might change."""
    return torch.arange(4.0).square().add(3 * number).sin()


class Script:
    """A fixed job with a scheduler and state of its own. The others vary it."""

    def __init__(self, name, weights_seed, **settings):
        torch.manual_seed(weights_seed)
        self.model = self.make_model()
        self.optimizer = shardstep.DistributedOptimizer(
            self.model, self.make_optimizer(), job=name, **settings
        )
        self.job = self.optimizer.job
        self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, step_size=3, gamma=0.5)
        self.tally = Tally()
        self.job.register_state("tally", self.tally)
        self.trace = []

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 4))

    def make_optimizer(self):
        return optim.AdamW(self.model.parameters(), lr=0.02)

    def loss(self, numbers):
        inputs = torch.stack([example(number) for number in numbers])
        return nn.functional.mse_loss(self.model(inputs), inputs.flip(1))

    def learn(self, numbers):
        rate = self.optimizer.param_groups[0]["lr"]
        self.trace.append(f"examples {numbers}, lr {rate:g}, tally {int(self.tally.seen)}")
        self.optimizer.zero_grad()
        self.loss(numbers).backward()
        self.optimizer.step()

    def train(self, until):
        self.job.register_state("scheduler", self.scheduler)
        for step in range(self.job.step, until):
            self.learn([step, 20 + step + 10 * self.job.rank])
            self.scheduler.step()
            self.tally.seen += 1 + self.job.rank

    def tensors(self):
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}


class Elastic(Script):
    def __init__(self, name, weights_seed, **settings):
        super().__init__(name, weights_seed, slots=2, seed=7, **settings)

    def learn(self, numbers):
        self.tally.seen += sum(numbers)
        super().learn(numbers)

    def train(self, until):
        for step, slot in self.job.slots(until, scheduler=self.scheduler):
            self.learn([step, 20 + step + 10 * slot])


class Loader(Elastic):
    """An epoch is three steps, so it is saved in the middle of its second."""

    def train(self, until):
        for numbers in self.job.loader(range(13), 2, until, scheduler=self.scheduler):
            self.learn(numbers.tolist())


class Asynchronous(Script):
    def __init__(self, name, weights_seed, **settings):
        super().__init__(name, weights_seed, mode="async", **settings)

    def make_optimizer(self):
        return optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)


class Table(Script):
    """Some of its rows are first used after the checkpoint."""

    def make_model(self):
        table = shardstep.Embedding("table", 4, optimizer="sparse_adam")
        return nn.ModuleDict(
            {"table": table, "sparse": nn.Embedding(6, 4, sparse=True), "head": nn.Linear(4, 4)}
        )

    def make_optimizer(self):
        return optim.Adagrad(self.model.parameters(), lr=0.1)

    def loss(self, numbers):
        places = torch.tensor(numbers)
        rows = self.model.table(TABLE_IDS[places % 12]) + self.model.sparse(places % 6)
        return (self.model.head(rows) - example(numbers[0])).square().mean()

    def tensors(self):
        with torch.no_grad():
            return super().tensors() | {"table": self.model.table(TABLE_IDS)}


SCRIPTS = {
    "fixed": Script,
    "elastic": Elastic,
    "loader": Loader,
    "async": Asynchronous,
    "table": Table,
}
"""By job name. "fixed" has two ranks, and the others one worker."""


def run(name, servers, until, weights_seed, resume):
    """Returns the first step, the tensors then and at the end, and what each gradient was of."""
    script = SCRIPTS[name](name, weights_seed, servers=servers, resume=resume)
    with script.optimizer:
        first, before = script.job.step, script.tensors()
        script.train(until)
        return first, before, script.tensors(), script.trace
