"""An ordinary DDP script. Only the import and the backend's name are Shardstep's.

shardstep run --workers 2 -- python examples/with_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardstep  # noqa: F401


def main() -> None:
    dist.init_process_group("shardstep")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    )
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.01)
    for step in range(101):
        inputs = torch.randn(32, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 20 == 0:
            dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: mean loss {loss.item()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
