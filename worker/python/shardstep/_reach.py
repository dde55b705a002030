"""Calls that torch makes on a module's parameters, for submodules that have none here."""

import functools
from typing import Any

from torch import nn

from ._remote import RemoteModule
from ._tables import Table

_REACHED: dict[str, tuple[type[nn.Module], ...]] = {
    "zero_grad": (Table, RemoteModule),
    "requires_grad_": (Table,),
}


def _pass_down(module: nn.Module, method: str, *arguments: Any, **keywords: Any) -> Any:
    for part in module.modules():
        if isinstance(part, _REACHED[method]):
            getattr(part, method)(*arguments, **keywords)
    return getattr(type(module), method)(module, *arguments, **keywords)


def reach_parts(model: nn.Module) -> None:
    """Makes those calls of each module reach its tables and remote modules."""
    for method, kinds in _REACHED.items():
        if not any(isinstance(part, kinds) for part in model.modules()):
            continue
        for module in model.modules():
            has_one = any(isinstance(part, kinds) for part in module.modules())
            if has_one and not isinstance(module, kinds):
                vars(module)[method] = functools.partial(_pass_down, module, method)
