"""Optimizer state between torch's format and the servers."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim

from . import _core
from ._errors import UsageError
from ._model import Model, optimizer_name

StateDict = dict[str, Any]


class StateBridge:
    """Makes the wrapped optimizer's state_dict() and load_state_dict() reach the servers.

    It works through that optimizer's own hooks. So the format is torch's by construction, and it
    does not matter which of the two optimizers a script calls.
    """

    def __init__(self, optimizer: optim.Optimizer, model: Model, replica: _core.Replica) -> None:
        self._optimizer = optimizer
        self._model = model
        self._replica = replica
        self._counts_steps = not isinstance(optimizer, optim.SGD)
        self._names = [name for name in _core.state_array_names(optimizer_name(optimizer)) if name]
        self._loading: list[StateDict] = []

        if replica.is_new:
            self._upload([optimizer.state.get(p, {}) for p in model.optimized()])
        optimizer.state.clear()
        self._hooks = [
            optimizer.register_state_dict_pre_hook(self._download, prepend=True),
            optimizer.register_state_dict_post_hook(lambda stock, _: stock.state.clear()),
            optimizer.register_load_state_dict_pre_hook(self._set_state_aside),
            optimizer.register_load_state_dict_post_hook(self._finish_loading),
            optimizer.register_step_pre_hook(self._refuse_step),
        ]

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _download(self, optimizer: optim.Optimizer) -> None:
        parameters = self._model.parameters
        states: dict[int, StateDict] = defaultdict(dict)

        def create(index: int, array: int) -> Tensor:
            with torch.inference_mode(False):
                values = torch.zeros(parameters[index].shape, dtype=torch.float32, device="cpu")
            states[index][self._names[array]] = values
            return values

        steps = self._replica.read_state(create)
        for index, state in sorted(states.items()):
            is_plain = isinstance(optimizer, optim.SparseAdam)
            count = steps[index] if is_plain else torch.tensor(float(steps[index]))
            step = {"step": count} if self._counts_steps else {}
            optimizer.state[parameters[index]] = step | state

    def _set_state_aside(self, _: optim.Optimizer, saved: StateDict) -> StateDict:
        self._replica.require_whole("load_state_dict()")
        # torch would cast it to each parameter's dtype, and lose the float32 of a bfloat16 model.
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        self._loading = [saved["state"].get(key, {}) for key in keys]
        self._check(self._loading)
        return saved | {"state": {}}

    def _finish_loading(self, _: optim.Optimizer) -> None:
        states, self._loading = self._loading, []
        self._upload(states)

    def _check(self, states: list[StateDict]) -> None:
        # Lists of unequal length are for torch to report.
        for parameter, state in zip(self._model.optimized(), states, strict=False):
            name = self._model.entries[self._model.index_of(parameter)].names[0]
            for key, value in state.items():
                if key != "step" and key not in self._names:
                    raise UsageError(
                        f'the state of "{name}" has "{key}", so it is another optimizer\'s.'
                    )
                if key != "step" and value is not None and value.shape != parameter.shape:
                    raise UsageError(
                        f'"{name}" has shape {list(parameter.shape)}, and its "{key}" has shape '
                        f"{list(value.shape)}. The state is another model's."
                    )

    def _upload(self, states: list[StateDict]) -> None:
        """`states` has an item for each of the optimizer's parameters, in its order."""
        count = len(self._model.entries) + len(self._model.tables)
        steps = [0] * count
        arrays: list[list[Tensor | None]] = [[None] * count for _ in self._names]
        for parameter, state in zip(self._model.optimized(), states, strict=True):
            index = self._model.index_of(parameter)
            steps[index] = int(state.get("step", 0))
            for name, array in zip(self._names, arrays, strict=True):
                if state.get(name) is not None:
                    array[index] = state[name].to("cpu", torch.float32)
        self._replica.write_state(steps, arrays)

    def _refuse_step(self, stepping: optim.Optimizer, *_: object) -> None:
        if stepping is not self._optimizer:  # The DistributedOptimizer runs the same hooks.
            return
        raise UsageError(
            "step() was called on the wrapped optimizer, which would train this rank alone. Call "
            "it on the DistributedOptimizer."
        )
