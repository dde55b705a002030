"""Hugging Face Accelerate with a DistributedOptimizer in place of DDP."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import accelerate
from torch import Tensor, nn, optim

from .. import _frameworks
from .._errors import UsageError
from .._optimizer import DistributedOptimizer
from . import _gradients
from ._wrapping import OptimizerWrapper, require_world_size

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """``accelerate.Accelerator``, whose ``prepare()`` wraps the optimizer and not the model.

    Args:
        shardstep_options: Keyword arguments for each ``shardstep.DistributedOptimizer``. The other
            arguments are Accelerate's.
    """

    def __init__(
        self, *args: Any, shardstep_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._adapt(shardstep_options)

    def _adapt(self, options: Mapping[str, Any] | None) -> None:
        kind = self.distributed_type.value
        if not (kind == "NO" or kind.startswith("MULTI_")):
            raise UsageError(f"the adapter stands in for DDP, and Accelerate is set up for {kind}.")
        require_world_size(
            self.num_processes, "Without a GPU, pass cpu=True, or use_cpu=True for Trainer."
        )
        self._shardstep_options = options or {}
        # Weak, so that free_memory() still frees them.
        self._model_refs: list[weakref.ref[nn.Module]] = []
        self._optimizer_refs: list[weakref.ref[DistributedOptimizer]] = []
        self._without_optimizer: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def distributed_optimizers(self) -> list[DistributedOptimizer]:
        """The ``DistributedOptimizer`` objects that ``prepare()`` has made or got, in order."""
        return [each for ref in self._optimizer_refs if (each := ref()) is not None]

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """As in Accelerate, but wraps each optimizer in a ``DistributedOptimizer``.

        Pass an optimizer together with its model, or in a later call.
        """
        placements: Sequence[bool | None] = device_placement or [None] * len(args)
        if len(args) < 2 or len(placements) != len(args):
            return super().prepare(*args, device_placement=device_placement)
        # A model must be on its device before its optimizer is wrapped.
        order = sorted(range(len(args)), key=lambda i: not isinstance(args[i], nn.Module))
        prepared = super().prepare(
            *(args[i] for i in order), device_placement=[placements[i] for i in order]
        )
        return tuple(prepared[order.index(i)] for i in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if weakref.ref(model) not in self._model_refs:
            self._model_refs.append(weakref.ref(model))
            if not evaluation_mode:
                self._without_optimizer.add(model)
        # Evaluation mode does all the rest, and leaves out only the DDP wrap.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(
        self, optimizer: optim.Optimizer, device_placement: bool | None = None
    ) -> Any:
        if isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
            return super().prepare_optimizer(optimizer, device_placement)
        models = self._models_of(optimizer)
        if not isinstance(optimizer, DistributedOptimizer):
            model = models[0] if len(models) == 1 else nn.ModuleList(models)
            wrapper = OptimizerWrapper(
                model, self.process_index, self.num_processes, self._shardstep_options
            )
            optimizer = wrapper.wrap(optimizer, len(self._optimizer_refs))
        if self.scaler is not None:
            _gradients.refuse_loss_scaling(optimizer)
        _frameworks.adapted.add(optimizer)
        if optimizer not in self.distributed_optimizers:
            self._optimizer_refs.append(weakref.ref(optimizer))
        self._without_optimizer -= models
        # Placing the servers' state would download it to the device, only to upload it again.
        if optimizer.job.step_on == "servers":
            device_placement = False
        return super().prepare_optimizer(optimizer, device_placement)

    def _models_of(self, optimizer: optim.Optimizer) -> list[nn.Module]:
        parameters = set(_gradients.parameters_of(optimizer))
        models = [model for ref in self._model_refs if (model := ref()) is not None]
        models = [model for model in models if not parameters.isdisjoint(model.parameters())]
        if not models:
            raise UsageError(
                "prepare() was given an optimizer, and no model that has its parameters. Prepare "
                "the model first or in the same call, and use one process for each GPU."
            )
        return models

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """A context in which backward sends none of the gradients of ``model``."""
        return _gradients.no_sync(self.distributed_optimizers, model)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """As in Accelerate. A prepared model with gradients must have a prepared optimizer."""
        super().backward(loss, **kwargs)
        for model in self._without_optimizer:
            if any(parameter.grad is not None for parameter in model.parameters()):
                raise UsageError(
                    f"a {type(model).__name__} has gradients, and no prepared optimizer to average "
                    "them. Pass its optimizer to prepare(), or call its requires_grad_(False)."
                )

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """As in Accelerate, but read the norm that it returns only after ``optimizer.step()``."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        norm = _gradients.clip_on_servers(
            self.distributed_optimizers, parameters, max_norm, norm_type
        )
        return super().clip_grad_norm_(parameters, max_norm, norm_type) if norm is None else norm

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        """As in Accelerate. If the servers step, it costs one more round trip."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        _gradients.average(self.distributed_optimizers, parameters)
        super().clip_grad_value_(parameters, clip_value)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """As in Accelerate, and then gives the loaded weights to the servers."""
        super().load_state(*args, **kwargs)
        for optimizer in self.distributed_optimizers:
            optimizer.job.push_weights()

    def end_training(self) -> None:
        """As in Accelerate, and closes the optimizers, which checkpoints the last step."""
        for optimizer in self.distributed_optimizers:
            optimizer.close()
        super().end_training()
