"""Fits a small network with Lightning. AdamW runs on the servers.

shardstep run --servers 1 --workers 2 -- python examples/with_lightning.py
"""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import shardstep
from shardstep.integrations.lightning import ShardstepStrategy


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main() -> None:
    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    data = TensorDataset(points, points.prod(1, keepdim=True))
    trainer = lightning.Trainer(
        strategy=ShardstepStrategy(),  # In place of "ddp".
        devices=shardstep.world_size(),
        max_epochs=10,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), DataLoader(data, batch_size=32))
    metrics = trainer.callback_metrics
    print(f"final loss {metrics['loss']:.4f}, gradient norm {metrics['grad_norm']:.2f}")


if __name__ == "__main__":
    main()
