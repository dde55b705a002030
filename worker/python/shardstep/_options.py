"""A script's arguments as the core's Options."""

import os
from collections.abc import Mapping
from typing import Any

from . import _core
from ._errors import UsageError


def make_options(arguments: Mapping[str, Any], but: str = "") -> _core.Options:
    """From a function's ``locals()``: those that are settings, `but` one of another meaning."""
    options = _core.Options()
    for name, value in arguments.items():
        if name == but or name.startswith("_") or not hasattr(options, name):
            continue
        if name == "servers" and not isinstance(value, str | None):
            value = ",".join(value)
        try:
            setattr(options, name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        except TypeError:
            raise UsageError(f"{name} is {value!r}, which is not of its type or range.") from None
    return options
