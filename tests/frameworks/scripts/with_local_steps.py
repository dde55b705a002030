"""Scripts with the LocalSteps callbacks, and with DiLoCo written out in their place."""

import lightning
import torch.distributed as dist
import transformers

import shardstep
from shardstep.integrations import lightning as for_lightning
from shardstep.integrations import transformers as for_trainer
from tests.frameworks.scripts import with_lightning, with_trainer
from tests.frameworks.scripts.regression import make_loader
from tests.local.diloco import DiLoCo

SETTINGS = {"local_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.9, "fragments": 2, "delay": 1}


def _diloco(model):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return DiLoCo(model, **SETTINGS)


class _TrainerOracle(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self._diloco = _diloco(model)

    def on_optimizer_step(self, *_, **__):
        self._diloco.step()

    def on_train_end(self, *_, **__):
        self._diloco.close()


class _LightningOracle(lightning.Callback):
    def on_train_start(self, _, module):
        self._diloco = _diloco(module)

    def on_train_batch_end(self, _trainer, _module, _outputs, _batch, index):
        if index % 2 == 1:
            self._diloco.step()

    def on_train_end(self, *_):
        self._diloco.close()


def trainer(folder, is_ours, steps):
    """The weights, the steps that this run took, and its last rate."""
    callback = for_trainer.LocalSteps(**SETTINGS) if is_ours else _TrainerOracle()
    keywords, model = {"callbacks": [callback]}, with_trainer.make_model()
    changes = {"max_steps": steps, "eval_strategy": "no", "save_steps": 100}
    made = with_trainer.make_trainer(transformers.Trainer, folder, model, keywords, **changes)
    made.train()
    return dict(model.state_dict()), made.state.global_step, made.lr_scheduler.get_last_lr()[0]


def lightning_fit(folder, is_ours, steps):
    callback = for_lightning.LocalSteps(**SETTINGS) if is_ours else _LightningOracle()
    module, devices = with_lightning.Regression(), shardstep.world_size()
    made = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_steps=steps,
        accumulate_grad_batches=2,
        callbacks=[callback],
        default_root_dir=folder,
        enable_checkpointing=False,
        **with_lightning.QUIET,
    )
    made.fit(module, make_loader(48))
    return dict(module.state_dict()), made.global_step, made.optimizers[0].param_groups[0]["lr"]
