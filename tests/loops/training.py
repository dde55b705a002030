"""One script for elastic and fixed jobs, which uses all that a loop can do."""

import json
import multiprocessing
import random
import re
import time

import numpy as np
import torch
from torch import nn, optim
from torch.utils.data import IterableDataset

import shardstep

EXAMPLES, HELD_OUT, BATCH = 50, 23, 4


def augmented(number):
    noise = torch.randn(3) + random.random() + np.random.rand()
    return number, noise.float() / 10 + number / EXAMPLES


class Augmented:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return augmented(number)


class Numbers(IterableDataset):
    """As torchdata would have it. It does not start again by itself."""

    def __init__(self, count, make=int):
        self.count, self.make, self.next, self.loads = count, make, 0, 0

    def __iter__(self):
        while self.next < self.count:
            self.next += 1
            yield self.make(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]
        self.loads += self.next > 0


class Journal(list):
    """Registered state that after_step adds to."""

    def state_dict(self):
        return self[:]

    def load_state_dict(self, entries):
        self[:] = entries


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


def train(stream=False, epochs=2, num_workers=0, seconds=0, interrupt=None, **settings):
    """Returns the weights, their average and the journal. `interrupt` hears of each task."""
    model = make_model()
    journal = Journal()
    with shardstep.DistributedOptimizer(
        model, optim.AdamW(model.parameters(), 0.01), **{"ema_decay": 0.8} | settings
    ) as optimizer:
        job = optimizer.job
        job.register_state("journal", journal)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def begin(task):
            if interrupt is not None:
                interrupt(task, job.step)
            time.sleep(seconds)

        def record(numbers, loss):
            job.mean(loss, len(numbers))
            for power in (0, 1, 2):
                job.mean((numbers.double() ** power).mean(), len(numbers), f"moment {power}")

        def evaluate(batch):
            begin("validation")
            numbers, inputs = batch
            record(numbers, model(inputs).square().mean())
            if "ema_decay" not in settings:
                averaged = torch.func.functional_call(model, optimizer.ema_state_dict(), inputs)
                job.mean(averaged.square().mean(), len(numbers), "average")

        def after_step(step):
            begin("after_step")
            rate = scheduler.get_last_lr()[0]
            journal.append([step, job.epoch, job.epoch_ended, rate, job.means, job.validation])

        for numbers, inputs in job.loader(
            Numbers(EXAMPLES, augmented) if stream else Augmented(EXAMPLES),
            BATCH,
            epochs=epochs,
            num_workers=num_workers,
            scheduler=scheduler,
            validation=shardstep.Validation(Augmented(HELD_OUT), 5, evaluate),
            after_step=after_step,
        ):
            begin("slot")
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            record(numbers, loss)
            loss.backward()
            optimizer.step()
        average = {} if "ema_decay" in settings else optimizer.ema_state_dict()
    return job.digest(), {name: each.tolist() for name, each in average.items()}, journal[:]


def train_and_print(start_method="fork", **settings):
    multiprocessing.set_start_method(start_method, force=True)
    print("result:", json.dumps(train(**settings)))


def printed_result(worker):
    return json.loads(re.search(r"result: (.*)", worker.succeeds())[1])


def as_printed(result):
    return json.loads(json.dumps(result))


def batches(optimizer, *arguments, **keywords):
    taken = []
    for batch in optimizer.job.loader(*arguments, **keywords):
        taken.append(batch.tolist())
        optimizer.step()
    return taken


def learn(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).exp().sum().backward()
    optimizer.step()
