"""Scripts for Lightning."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

import shardstep
from shardstep.integrations.lightning import ShardstepStrategy
from tests.frameworks.scripts.regression import MAX_NORM, loss_of, make_loader, make_model

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regression(lightning.LightningModule):
    def __init__(self, wraps=False):
        super().__init__()
        self.net = make_model(shardstep.rank())
        self.wraps = wraps
        self.norms = {}

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        if self.wraps:
            optimizer = shardstep.DistributedOptimizer(self, optimizer)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        """Under DDP Lightning logs no norm, so the script does, to compare the adapter's with."""
        if not isinstance(self.trainer.strategy, ShardstepStrategy):
            self.log("grad_norm", torch.cat([p.grad.flatten() for p in self.parameters()]).norm())

    def on_train_batch_end(self, *_):
        if "grad_norm" in self.trainer.callback_metrics:
            self.norms[self.global_step] = self.trainer.callback_metrics["grad_norm"].clone()


class TwoOptimizers(lightning.LightningModule):
    """Takes turns as a GAN does, by manual optimization."""

    def __init__(self):
        super().__init__()
        self.nets = torch.nn.ModuleList(make_model(2 * shardstep.rank() + n) for n in range(2))
        self.automatic_optimization = False

    def training_step(self, batch):
        inputs, targets = batch
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(
                    loss_of(self.nets[0], (inputs, targets + self.nets[1](inputs)))
                )
                self.clip_gradients(optimizer, MAX_NORM)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for net in self.nets]


def make_trainer(way, folder, ddp_settings=None, **settings):
    cls = ShardstepStrategy if way.step_on else DDPStrategy
    return lightning.Trainer(
        accelerator="cpu",
        devices=shardstep.world_size(),
        strategy=cls(process_group_backend=way.backend, **way.keywords, **ddp_settings or {}),
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        max_epochs=3,
        **QUIET | settings,
    )


def train(way, folder, resume=None, wraps=False, algorithm="norm"):
    model = Regression(wraps)
    clipping = {"gradient_clip_val": MAX_NORM if algorithm == "norm" else 0.1}
    trainer = make_trainer(
        way, folder, accumulate_grad_batches=2, gradient_clip_algorithm=algorithm, **clipping
    )
    trainer.fit(model, make_loader(60), make_loader(24), ckpt_path=resume)
    trainer.save_checkpoint(folder / "after.ckpt")
    (metrics,) = trainer.validate(model, make_loader(24), verbose=False)
    return {
        "weights": model.state_dict(),
        "grad_norm": torch.tensor(list(model.norms.values()) if algorithm == "norm" else []),
        "val_loss": metrics["val_loss"],
        "saved": torch.load(folder / "after.ckpt")["optimizer_states"][0]["state"],
    }


def train_two_optimizers(way, folder):
    model = TwoOptimizers()
    make_trainer(way, folder, {"find_unused_parameters": True}).fit(model, make_loader(24))
    return model.state_dict()


def refusal(folder, with_adapter, wraps=False, scales=False, **settings):
    if with_adapter:
        settings["strategy"] = ShardstepStrategy()
    if scales:
        settings["plugins"] = MixedPrecision("16-mixed", "cpu")
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, **QUIET | settings)
    with pytest.raises(shardstep.UsageError) as raised:
        trainer.fit(Regression(wraps), make_loader(8), make_loader(8))
    return str(raised.value)
