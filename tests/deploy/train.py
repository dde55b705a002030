"""The worker of the deployment tests: a small fixed job that resumes with the same bits."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

COMMAND = (sys.executable, __file__)


def digests(output):
    return re.findall(r"weight digest: (\w+)", output)


def main():
    # Here, so that the tests which only start this file do not pay for the import.
    import torch

    import shardstep

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--slow-until", type=Path, help="crawls while this file is missing")
    parser.add_argument("--die-once", type=Path, help="rank 1 makes this file and dies at step 10")
    parser.add_argument("--replicas", type=int)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
    adamw = torch.optim.AdamW(model.parameters())
    settings = {"chunk_bytes": 16384, "replicas": args.replicas}
    with shardstep.DistributedOptimizer(model, adamw, **settings) as optimizer:
        job = optimizer.job
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        job.register_state("scheduler", scheduler)
        say(f"rank {job.rank} of {job.world_size} starts at step {job.step}")
        for step in range(job.step, args.steps):
            if step == 10 and job.rank == 1 and args.die_once and not args.die_once.exists():
                args.die_once.touch()
                os.kill(os.getpid(), 9)
            torch.manual_seed(step * job.world_size + job.rank)
            inputs = torch.randn(8, 64)
            optimizer.zero_grad()
            (model(inputs) - inputs[:, :1]).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if args.slow_until and not args.slow_until.exists():
                say(f"rank {job.rank} has done step {job.step}")
                time.sleep(0.5)
    say(f"weight digest: {job.digest()}")


def say(line):
    """In one write, since ranks may share a pipe."""
    os.write(1, f"{line}\n".encode())


if __name__ == "__main__":
    main()
