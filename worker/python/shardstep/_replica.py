"""step_on="workers": the model and optimizer of a rank that steps by itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils.hooks import RemovableHandle

from . import _core
from ._model_adapter import ModelAdapter
from ._optimizer_list import members_of
from ._optimizer_state import is_only_initializing, wrapped_step_error
from ._snapshots import Snapshots, scheduled_settings

_engine: Any = torch.autograd.Variable._execution_engine


class _EndOfBackward:
    """Has the core average the gradients before backward() returns."""

    def __init__(self, core: _core.WorkerCore) -> None:
        self._core = core
        self._watched_task = -1
        self._handles: list[RemovableHandle] = []

    def on_gradient(self, index: int, parameter: Tensor) -> None:
        self._core.on_gradient(index, parameter)
        self._watch()

    def _watch(self, *_: object) -> None:
        if (task := torch._C._current_graph_task_id()) != self._watched_task:
            self._watched_task = task
            _engine.queue_callback(self._on_end)

    def _on_end(self) -> None:
        # A reentrant checkpoint runs a backward inside a node of the real one, which goes on.
        node = torch._C._current_autograd_node()
        if later := [each for each, _ in getattr(node, "next_functions", ()) if each is not None]:
            self._handles += [each.register_prehook(self._watch) for each in later]
            return
        while self._handles:
            self._handles.pop().remove()
        self._core.send_gradients()
        _engine.queue_callback(self._core.receive_gradients)


class Replica(ModelAdapter):
    """As under DDP, it averages the gradients of all the model's parameters."""

    def __init__(self, model: nn.Module, optimizer: optim.Optimizer, with_buffers: bool) -> None:
        super().__init__(model, optimizer, with_buffers)
        names = {entry.tensor: entry.names[0] for entry in self.entries if not entry.is_buffer}
        device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.snapshots = Snapshots(members_of(optimizer), names, device)
        self._is_stepping = False

    def hook(self, core: _core.WorkerCore) -> None:
        end = _EndOfBackward(core)
        for index, parameter in enumerate(self.parameters):
            if not parameter.is_floating_point():
                continue
            # Frozen ones too, so that the first backward after they thaw is averaged.
            was_trained = parameter.requires_grad
            report = functools.partial(end.on_gradient, index)
            self._hooks[index] = [
                parameter.requires_grad_().register_post_accumulate_grad_hook(report)
            ]
            parameter.requires_grad_(was_trained)
        self._guard_optimizer()

    def _guard_optimizer(self) -> None:
        self._hooks[-1] = [
            each.register_step_pre_hook(self._refuse_direct_step)
            for each in members_of(self._optimizer)
            if hasattr(each, "_optimizer_step_pre_hooks")
        ]

    def _refuse_direct_step(self, *_: object) -> None:
        if not self._is_stepping:
            raise wrapped_step_error()

    def step(
        self,
        core: _core.WorkerCore,
        closure: Callable[[], Any] | None,
        samples: int | None,
        found_inf: Tensor | None,
        grad_scale: Tensor | None,
    ) -> Any:
        """The last two are what torch's GradScaler leaves to an optimizer that skips by itself."""
        if closure is None and is_only_initializing(self._optimizer, self, core):
            return self._step_optimizer()

        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            core.prepare_gradients(samples)
            return loss

        core.begin_local_step()
        if grad_scale is not None:
            self.scale_gradients(grad_scale.double().reciprocal().item())
        is_skipped = bool(found_inf) or (closure is None and not core.prepare_gradients(samples))
        loss = None if is_skipped else self._step_optimizer(*([evaluate] if closure else []))
        core.end_local_step(is_skipped)
        return loss

    def _step_optimizer(self, *closure: Callable[[], Any]) -> Any:
        self._is_stepping = True
        try:
            return self._optimizer.step(*closure)
        finally:
            self._is_stepping = False

    def on_group_added(self) -> None:
        self.snapshots.on_group_added()

    # The core calls the rest.

    def gradients(self) -> list[Tensor | None]:
        buffers: list[Tensor | None] = [None] * (len(self.entries) - len(self.parameters))
        return [parameter.grad for parameter in self.parameters] + buffers

    def gradient_norm(self) -> float:
        gradients = [p.grad for p in self.optimized() if p.grad is not None]
        gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
        return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0

    def _settings(self, group: dict[str, Any]) -> dict[str, float]:
        return scheduled_settings(group)

    def strays(self) -> list[int]:
        return []
