"""A script's arguments as the core's Options."""

import os
from collections.abc import Sequence

from . import _core
from ._errors import UsageError


def make_options(servers: str | Sequence[str] | None, **values: object) -> _core.Options:
    if servers is not None and not isinstance(servers, str):
        servers = ",".join(servers)
    options = _core.Options()
    for name, value in (values | {"servers": servers}).items():
        try:
            setattr(options, name, os.fspath(value) if isinstance(value, os.PathLike) else value)
        except TypeError:
            raise UsageError(f"{name} is {value!r}, which is not of its type or range.") from None
    return options
