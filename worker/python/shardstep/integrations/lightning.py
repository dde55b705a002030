"""PyTorch Lightning with a DistributedOptimizer in place of DDP, or with local steps."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn, optim

from .._errors import UsageError
from .._job import Job
from .._optimizer import DistributedOptimizer
from . import _gradients
from ._local_steps import Synchronizer
from ._wrapping import OptimizerWrapper, require_world_size, unwrap

__all__ = ["LocalSteps", "ShardstepStrategy"]


class LocalSteps(pl.Callback):
    """A callback that makes a ``lightning.Trainer`` one worker of a local job.

    All the ranks of that Trainer train together under DDP, and count as one worker (an island). It
    starts from the job's weights, if there are any. Its ``max_steps``, and schedulers with the
    interval "step", follow the job's step. Give each worker data of its own, or another seed.

    Args:
        local_steps: The steps between two synchronisations of a weight.
        **options: Other keyword arguments of ``shardstep.DistributedOptimizer``.
    """

    def __init__(self, local_steps: int | None = None, **options: Any) -> None:
        self._options = {"local_steps": local_steps, **options}
        self._synchronizer: Synchronizer | None = None
        self._counted = 0
        self.job: Job | None = None
        """The job, or None until training begins."""

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.min_steps or trainer.min_epochs:
            raise UsageError(
                "LocalSteps ends with its job, which min_steps and min_epochs would outlast."
            )
        self._synchronizer = Synchronizer(pl_module, self._options)
        self.job = self._synchronizer.job
        self._counted = trainer.global_step
        self._follow_job(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._follow_job(trainer)

    def _follow_job(self, trainer: pl.Trainer) -> None:
        if (synchronizer := self._synchronizer) is None:
            return
        end = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        for _ in range(self._counted, trainer.global_step):
            if synchronizer.job.step < end:
                synchronizer.step()
        self._counted = trainer.global_step
        stepwise = [c.scheduler for c in trainer.lr_scheduler_configs if c.interval == "step"]
        synchronizer.catch_up(trainer.global_step, stepwise)
        # Before the last validation and checkpoint, which are to be of the job's weights.
        if synchronizer.job.step >= end:
            trainer.should_stop = True
            self._close()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._close(exception)

    def _close(self, error: BaseException | None = None) -> None:
        synchronizer, self._synchronizer = self._synchronizer, None
        if synchronizer is not None:
            synchronizer.close(error)


class ShardstepStrategy(DDPStrategy):
    """``DDPStrategy``, which wraps the optimizers for each ``fit()``, and not the model.

    A step that clips by norm logs that norm as "grad_norm", or as "grad_norm_1" for the second
    optimizer.

    Args:
        shardstep_options: Keyword arguments for each ``shardstep.DistributedOptimizer``. The other
            arguments are DDPStrategy's.
    """

    def __init__(
        self, *args: Any, shardstep_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._shardstep_options = shardstep_options or {}
        self._norms: dict[optim.Optimizer, Tensor] = {}

    @property
    def distributed_optimizers(self) -> list[DistributedOptimizer]:
        """The optimizers during ``fit()``. Afterwards ``optimizers`` are the stock ones again."""
        return [each for each in self.optimizers if isinstance(each, DistributedOptimizer)]

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup_environment(self) -> None:
        require_world_size(self.world_size, "Set devices and num_nodes to match the launcher.")
        super().setup_environment()

    def configure_ddp(self) -> None:
        """Leaves the model unwrapped."""

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        self._unwrap()  # LearningRateFinder sets them up again in the middle of a fit.
        wrapper = OptimizerWrapper(
            self._module, self.global_rank, self.world_size, self._shardstep_options
        )
        super().setup_optimizers(trainer)
        self.optimizers = [wrapper.wrap(each, index) for index, each in enumerate(self.optimizers)]
        if getattr(self.precision_plugin, "scaler", None) is not None:
            for optimizer in self.distributed_optimizers:
                _gradients.refuse_loss_scaling(optimizer)
        # Lightning clips in the precision plugin, which the script may have chosen itself.
        vars(self.precision_plugin)["clip_gradients"] = self._clip_gradients

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with _gradients.no_sync(self.distributed_optimizers, self._module):
            yield

    def _clip_gradients(
        self,
        optimizer: optim.Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val <= 0:
            return
        if isinstance(optimizer, LightningOptimizer):
            optimizer = optimizer.optimizer
        parameters = _gradients.parameters_of(optimizer)
        if gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            _gradients.average(self.distributed_optimizers, parameters)
            nn.utils.clip_grad_value_(parameters, clip_val)
            return
        norm = _gradients.clip_on_servers(self.distributed_optimizers, parameters, clip_val)
        if norm is None:
            norm = nn.utils.clip_grad_norm_(parameters, clip_val)
        self._norms[optimizer] = norm

    def optimizer_step(
        self, optimizer: optim.Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        output = super().optimizer_step(optimizer, closure, *args, **kwargs)
        if (norm := self._norms.pop(optimizer, None)) is not None:
            index = self.optimizers.index(optimizer)
            self._module.log(f"grad_norm_{index}" if index else "grad_norm", norm)
        return output

    def optimizer_state(self, optimizer: optim.Optimizer) -> dict[str, Tensor]:
        # Only rank 0 writes the checkpoint, so the others need not download the state.
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        for optimizer in self.distributed_optimizers:
            optimizer.job.push_weights()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # Lightning's own would then download the servers' state to the device.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def on_exception(self, exception: BaseException) -> None:
        self._unwrap(exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        self._unwrap()
        super().teardown()

    def _unwrap(self, error: BaseException | None = None) -> None:
        vars(self.precision_plugin).pop("clip_gradients", None)
        self._norms.clear()
        self.optimizers = [
            unwrap(each, error) if isinstance(each, DistributedOptimizer) else each
            for each in self.optimizers
        ]
