"""Local steps: workers that train by themselves, and exchange 4 bits a weight now and then.

shardstep run --workers 2 --mode local -- python examples/local_steps.py
"""

import torch
from torch import nn

import shardstep

STEPS = 600


def main() -> None:
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    inner = torch.optim.NAdam(model.parameters())
    with shardstep.DistributedOptimizer(
        model, inner, mode="local", local_steps=50, wire="int4"
    ) as optimizer:
        job = optimizer.job
        while job.step < STEPS:
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - job.step / STEPS)
            torch.manual_seed(job.step * job.world_size + job.rank)
            inputs = torch.randn(32, 16)
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if job.step % 100 == 0:
                print(f"step {job.step}: loss {loss.item():.4f}")
    print(f"weight digest: {job.digest()}")


if __name__ == "__main__":
    main()
