"""Calls that torch makes on a module's parameters, for submodules that have none here."""

import functools
from typing import Any

from torch import nn

from ._remote import RemoteModule
from ._tables import Table


def _parts(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, Table | RemoteModule)]


def _pass_down(module: nn.Module, method: str, *arguments: Any, **keywords: Any) -> Any:
    for part in _parts(module):
        getattr(part, method)(*arguments, **keywords)
    return getattr(type(module), method)(module, *arguments, **keywords)


def reach_parts(model: nn.Module) -> None:
    """Makes two calls of each module reach its tables and remote modules."""
    for module in model.modules() if _parts(model) else ():
        if (parts := _parts(module)) and parts[0] is not module:
            for method in ("zero_grad", "requires_grad_"):
                vars(module)[method] = functools.partial(_pass_down, module, method)
