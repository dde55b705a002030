"""PyTorch Lightning with a DistributedOptimizer in place of DDP."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn, optim

from .._optimizer import DistributedOptimizer
from . import _gradients
from ._wrapping import OptimizerWrapper, require_world_size, unwrap

__all__ = ["ShardstepStrategy"]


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
