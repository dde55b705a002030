"""Optimizer state between torch's format and the servers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, optim

from . import _core
from ._errors import UsageError
from ._model_adapter import ModelAdapter, optimizer_name

StateDict = dict[str, Any]
States = MutableMapping[Tensor, StateDict]

UNSENT_EDIT = (
    "optimizer.state was edited after the last step, and the checkpoint does not have that edit. "
    "To keep it, call optimizer.load_state_dict(optimizer.state_dict()) on every rank first."
)


class _LazyStates(States):
    """What ``optimizer.state`` is: the dict that `get` returns whenever a script looks."""

    def __init__(self, get: Callable[[], States]) -> None:
        self._get = get

    def __getitem__(self, parameter: Tensor) -> StateDict:
        return self._get()[parameter]

    def __setitem__(self, parameter: Tensor, state: StateDict) -> None:
        self._get()[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._get()[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._get()

    # Mapping's own would make an entry for each key that they are asked about.

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self._get().get(parameter, default)

    def pop(self, parameter: Tensor, *default: Any) -> Any:
        return self._get().pop(parameter, *default)

    def setdefault(self, parameter: Tensor, default: Any = None) -> Any:
        return self._get().setdefault(parameter, default)

    def clear(self) -> None:
        self._get().clear()

    def copy(self) -> States:
        return defaultdict(dict, self._get())

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self._get()))

    def __repr__(self) -> str:
        return repr(self._get())


def _copy_of(state: StateDict) -> dict[str, Tensor]:
    """In a form that the servers would keep."""
    return {
        key: torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
        for key, value in state.items()
        if isinstance(value, Tensor | int | float)
    }


def _is_same(state: StateDict, copy: dict[str, Tensor]) -> bool:
    now = _copy_of(state)
    return now.keys() == copy.keys() and all(torch.equal(now[key], copy[key]) for key in now)


def is_only_initializing(
    optimizer: optim.Optimizer, model: ModelAdapter, core: _core.WorkerCore
) -> bool:
    """Whether a step would be the empty one by which torch.distributed.checkpoint makes state.

    It has a rate of zero, and gradients of zeros that no backward made.
    """
    if any(group.get("lr") != 0 for group in optimizer.param_groups):
        return False
    gradients = [p.grad for p in model.optimized() if p.requires_grad]
    return (
        bool(gradients)
        and not core.has_run_backward()
        and all(each is not None and not each.is_sparse and not each.any() for each in gradients)
        and not optimizer.state
    )


def wrapped_step_error() -> UsageError:
    return UsageError(
        "step() was called on the wrapped optimizer, which would leave the job out of it. Call it "
        "on the DistributedOptimizer."
    )


class StateBridge:
    """Makes the wrapped optimizer's state, state_dict() and load_state_dict() reach the servers.

    It works through that optimizer's own attribute and hooks. So the format is torch's by
    construction, and it does not matter which of the two optimizers a script uses. The state is
    fetched when a script first looks at it in a step, and sent back if the script edits it.
    """

    def __init__(
        self, optimizer: optim.Optimizer, model: ModelAdapter, core: _core.WorkerCore
    ) -> None:
        self._optimizer = optimizer
        self._model = model
        self._worker_core = core
        self._counts_steps = not isinstance(optimizer, optim.SGD)
        self._names = [name for name in _core.state_array_names(optimizer_name(optimizer)) if name]
        self._loading: States = {}
        self._lazy = _LazyStates(self._states)
        self._fetched: States | None = None
        self._fetched_at = 0
        self._as_fetched: dict[Tensor, dict[str, Tensor]] | None = None
        """To tell an edit by. None while only state_dict() is looking."""

        if core.is_new:
            self._upload(optimizer.state)
        self.forget()
        self._hooks = [
            optimizer.register_state_dict_pre_hook(self._begin_saving, prepend=True),
            optimizer.register_state_dict_post_hook(self._finish_saving),
            optimizer.register_load_state_dict_pre_hook(self._set_state_aside),
            optimizer.register_load_state_dict_post_hook(self._finish_loading),
            optimizer.register_step_pre_hook(self._refuse_step),
        ]

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._optimizer.state = defaultdict(dict)
        self._fetched = self._as_fetched = None

    def forget(self) -> None:
        self._fetched = self._as_fetched = None
        self._optimizer.state = self._lazy  # type: ignore[assignment]

    def is_edited(self) -> bool:
        if self._optimizer.state is not self._lazy:
            return True
        if self._fetched is None or self._as_fetched is None:
            return False
        return not all(
            _is_same(self._fetched.get(parameter, {}), self._as_fetched.get(parameter, {}))
            for parameter in self._model.optimized()
        )

    def send_edits(self) -> None:
        """Before a step. If there are any, it takes every rank, as load_state_dict() does."""
        if self.is_edited():
            self._worker_core.require_whole("editing optimizer.state")
            states = self._optimizer.state
            self._check(states)
            self._upload(states)
        self.forget()

    def initialize(self) -> None:
        """Stands in for a step that is_only_initializing(). It is not counted."""
        twins = {p: p.detach().to("cpu", torch.float32, copy=True) for p in self._model.optimized()}
        for parameter, twin in twins.items():
            twin.grad = None if parameter.grad is None else torch.zeros_like(twin)
        plain = {"foreach": False, "fused": False, "capturable": False, "lr": 0.0}
        groups = [
            group | plain | {"params": [twins[p] for p in group["params"] if p in twins]}
            for group in self._optimizer.param_groups
        ]
        for group in groups:
            group.pop("param_names", None)
        stock = type(self._optimizer)(groups)  # type: ignore[call-arg]
        stock.step()
        self._optimizer.state.update(
            {p: stock.state[t] for p, t in twins.items() if t in stock.state}
        )

    def _states(self) -> States:
        is_stale = self._fetched_at != self._worker_core.step and not self.is_edited()
        if self._fetched is None or is_stale:
            self._fetched, self._fetched_at = self._download(), self._worker_core.step
            self._as_fetched = {p: _copy_of(state) for p, state in self._fetched.items()}
        return self._fetched

    def _begin_saving(self, _: optim.Optimizer) -> None:
        if self._as_fetched is None:
            self._fetched, self._fetched_at = self._download(), self._worker_core.step

    def _finish_saving(self, *_: object) -> None:
        if self._as_fetched is None:
            self._fetched = None

    def _download(self) -> States:
        parameters = self._model.parameters
        arrays: dict[int, StateDict] = defaultdict(dict)

        def create(index: int, array: int) -> Tensor:
            with torch.inference_mode(False):
                values = torch.zeros(parameters[index].shape, dtype=torch.float32, device="cpu")
            arrays[index][self._names[array]] = values
            return values

        steps = self._worker_core.read_state(create)
        optimized = set(map(id, self._model.optimized()))
        states: States = defaultdict(dict)
        for index, state in sorted(arrays.items()):
            is_plain = isinstance(self._optimizer, optim.SparseAdam)
            count = steps[index] if is_plain else torch.tensor(float(steps[index]))
            step = {"step": count} if self._counts_steps else {}
            if id(parameters[index]) in optimized:  # An earlier run may have trained others.
                states[parameters[index]] = step | state
        return states

    def _set_state_aside(self, _: optim.Optimizer, saved: StateDict) -> StateDict:
        self._worker_core.require_whole("load_state_dict()")
        # torch would cast it to each parameter's dtype, and lose the float32 of a bfloat16 model.
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        # Lists of unequal length are for torch to report.
        pairs = zip(parameters, keys, strict=False)
        self._loading = {parameter: saved["state"].get(key, {}) for parameter, key in pairs}
        self._check(self._loading)
        return saved | {"state": {}}

    def _finish_loading(self, _: optim.Optimizer) -> None:
        states, self._loading = self._loading, {}
        self.forget()
        self._upload(states)

    def _check(self, states: States) -> None:
        for parameter in self._model.optimized():
            name = self._model.entries[self._model.index_of(parameter)].names[0]
            for key, value in states.get(parameter, {}).items():
                if key != "step" and key not in self._names:
                    raise UsageError(
                        f'the state of "{name}" has "{key}", so it is another optimizer\'s. To '
                        'keep entries of your own there, pass step_on="workers".'
                    )
                if key != "step" and value is not None and value.shape != parameter.shape:
                    raise UsageError(
                        f'"{name}" has shape {list(parameter.shape)}, and its "{key}" has shape '
                        f"{list(value.shape)}. The state is another model's."
                    )

    def _upload(self, states: States) -> None:
        count = len(self._model.entries) + len(self._model.tables)
        steps = [0] * count
        arrays: list[list[Tensor | None]] = [[None] * count for _ in self._names]
        for parameter in self._model.optimized():
            index, state = self._model.index_of(parameter), states.get(parameter, {})
            steps[index] = int(state.get("step", 0))
            for name, array in zip(self._names, arrays, strict=True):
                if state.get(name) is not None:
                    array[index] = state[name].to("cpu", torch.float32)
        self._worker_core.write_state(steps, arrays)

    def _refuse_step(self, stepping: optim.Optimizer, *_: object) -> None:
        if stepping is self._optimizer:  # The DistributedOptimizer runs the same hooks.
            raise wrapped_step_error()
