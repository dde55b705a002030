"""One training script, in each way that a job may use its servers."""

import random
import time

import torch
from torch import optim

import shardstep
from tests.elastic.script import IDS, Net, Tally, stock_optimizer

KINDS = {
    "fixed": {},
    "clipped": {"ema_decay": 0.9},
    "averaged": {"shared_memory": 0},
    "overlapped": {"overlap": True, "wire": "bf16"},
    "quantised": {"wire": "int8", "host_sums": "on"},
    "tables": {"shared_memory": 0, "connections": 2},
    "on-workers": {"step_on": "workers", "shared_memory": 0},
    "on-workers-summed": {"step_on": "workers", "host_sums": "on", "wire": "int8"},
    "elastic": {"slots": 3},
    "elastic-tables": {"slots": 3, "shared_memory": 0},
    "async": {"mode": "async", "checkpoint_every": 5},
    "local": {"mode": "local", "local_steps": 4, "fragments": 2},
}
ENDLESS = 2**40


class Script:
    def __init__(self, kind, **settings):
        self.kind = kind
        self.model = Net("table" if "tables" in kind else "plain")
        settings = {"chunk_bytes": 16384} | KINDS[kind] | settings
        self.optimizer = shardstep.DistributedOptimizer(
            self.model, stock_optimizer(self.model), **settings
        )
        self.job = self.optimizer.job
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.995)
        self.tally = Tally()
        if "mode" not in settings:
            self.job.register_state("tally", self.tally)

    def compute(self, step, slot, seconds=0):
        print(f"began {step} {slot}")
        self.optimizer.zero_grad()
        loss = self.model()
        time.sleep(seconds)
        loss.backward()
        if self.kind == "averaged":
            self.optimizer.average_gradients()
        if self.kind in ("clipped", "tables", "elastic"):
            self.optimizer.clip_grad_norm_(1)
        self.optimizer.step()

    def steps(self, last):
        """Until the job has done so many."""
        if "slots" in KINDS[self.kind]:
            yield from self.job.slots(last, scheduler=self.scheduler, each_step=self.tally.add)
            return
        while (step := self.job.step) < last:
            torch.manual_seed(1000 * step + shardstep.rank())
            random.seed(step)
            yield step, shardstep.rank()
            if "mode" not in KINDS[self.kind]:
                self.tally.add(step)
                self.scheduler.step()

    def finish(self, last):
        for step, slot in self.steps(last):
            self.compute(step, slot)
        rows = [] if self.model.table is None else self.model.table(IDS).flatten().tolist()
        self.optimizer.close()
        if self.kind == "async":
            print("result: each worker has its own")
        else:
            print("result:", self.job.digest(), hash(tuple(rows)), self.tally.count)


def train(kind, folder, last, seconds=0.002, **settings):
    """Without a `last` step it trains until there is a file "stop", and a few steps more."""
    script = Script(kind, **settings)
    for step, slot in script.steps(ENDLESS) if last is None else ():
        # No other worker can be more than a step ahead of one that has yet to do its part.
        if shardstep.rank() == 0 and (folder / "stop").exists():
            (folder / "stop").write_text(str(step + 3))
            (folder / "stop").rename(folder / "last")
        if (folder / "last").exists():
            last = int((folder / "last").read_text())
            break
        script.compute(step, slot, seconds)
    script.finish(last)
