"""Fits a small network with Accelerate. AdamW runs on the servers.

shardstep run --servers 1 --workers 2 -- python examples/with_accelerate.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardstep.integrations.accelerate import Accelerator  # In place of accelerate.Accelerator.


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    data = TensorDataset(points, points.prod(1, keepdim=True))
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
    adamw = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, adamw, DataLoader(data, batch_size=32))

    for epoch in range(10):
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(inputs), targets)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()  # The servers measure the norm here, so read it afterwards.
                optimizer.zero_grad()
        accelerator.print(f"epoch {epoch + 1}: gradient norm {norm:.2f}")

    print(f"final loss {accelerator.reduce(loss.detach(), 'mean'):.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
