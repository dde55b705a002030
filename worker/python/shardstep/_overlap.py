"""Lets forward begin while the last step's weights are still coming.

Until a parameter has its new values its class is swapped for one that waits at the first use.
Unlike a hook on its module, that also catches a parent that reads a child's weight, a tied weight
in a functional call, and ``state_dict()``.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from . import _core
from ._errors import UsageError

_BLIND_PROPERTIES = (
    *("grad", "grad_fn", "requires_grad", "is_leaf", "shape", "ndim", "dtype", "layout"),
    *("device", "is_cpu", "is_cuda", "is_sparse"),
)
# What says nothing of the values, and so need not wait.
_BLIND = {
    *(getattr(Tensor, name).__get__ for name in _BLIND_PROPERTIES),
    *(Tensor.__dict__.get("grad", torch._C.TensorBase.grad).__set__, Tensor.__hash__),
    *(Tensor.size, Tensor.dim, Tensor.numel),
}

# By id(): how to wait for each parameter that is guarded.
_waits: dict[int, Callable[[], None]] = {}


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _unguard(parameter: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    _waits.pop(id(parameter), None)


def _await_all(values: Iterable[Any]) -> None:
    for tensor in _tensors_in(values):
        if wait := _waits.get(id(tensor)):
            _unguard(tensor)
            wait()


class AwaitedParameter(nn.Parameter):
    """A parameter whose new values may not have come."""

    @classmethod
    @_disable_dynamo  # As torch.compiler.disable, which would take seconds to import.
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _BLIND:
            _await_all((args, list(kwargs.values())))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    # These two would give the copy this class.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _await_all([self])
        return nn.Parameter.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _await_all([self])
        return nn.Parameter.__reduce_ex__(self, protocol)


def check_for_overlap(model: nn.Module) -> None:
    """Refuses what is known to read parameters behind torch's Python functions."""
    for name, module in model.named_modules():
        is_compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
        if is_compiled or isinstance(module, torch.jit.ScriptModule):
            raise UsageError(
                f"overlap cannot see when {repr(name) if name else 'the model'} uses its "
                "parameters, since it is compiled or scripted. Leave overlap off."
            )
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise UsageError(
                f'overlap needs plain parameters, and "{name}" is a {type(parameter).__name__}.'
            )


class Overlap:
    """Guards one optimizer's parameters from a step until each is needed."""

    def __init__(self) -> None:
        self._guarded: list[Tensor] = []

    def guard(self, core: _core.WorkerCore, parameters: Iterable[tuple[int, Tensor]]) -> None:
        for index, parameter in parameters:
            _waits[id(parameter)] = functools.partial(core.need, index)
            parameter.__class__ = AwaitedParameter
            self._guarded.append(parameter)

    def is_guarding(self) -> bool:
        return bool(self._guarded)

    def stop_guarding(self) -> None:
        while self._guarded:
            _unguard(self._guarded.pop())
