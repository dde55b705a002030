"""An elastic job: kill any worker or server, or change their number, and the digest is the same.

shardstep run --workers 2 --slots 4 --max-restarts 9 --checkpoint-every 50 -- \\
    python examples/elastic.py
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

import shardstep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()

    # Equal bits need the same threads and seed on every worker: any may start the job.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    points = torch.rand(5120, 2) * 2 - 1
    labels = (points.norm(dim=1) < 0.8).long()  # About half are inside the circle.
    data = TensorDataset(points[:4096], labels[:4096])
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)
    )

    def evaluate(step: int) -> None:
        if step % 100 != 0 and step != args.steps:
            return
        model.eval()
        with torch.no_grad():
            accuracy = (model(points[4096:]).argmax(1) == labels[4096:]).float().mean()
        model.train()
        print(f"step {step}: test accuracy {accuracy:.4f}")

    with shardstep.DistributedOptimizer(model, torch.optim.AdamW(model.parameters())) as optimizer:
        job = optimizer.job
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, args.steps)
        for x, y in job.loader(data, 32, args.steps, scheduler=scheduler, each_step=evaluate):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()

    if job.rank == 0:
        evaluate(job.step)
    print("weight digest:", job.digest())


if __name__ == "__main__":
    main()
