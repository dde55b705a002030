"""The errors that Shardstep raises, and the exit codes that go with them."""

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any


class Error(Exception):
    """The base of every error that Shardstep raises.

    A script that does not catch one exits with its ``exit_code``, which follows sysexits.h.
    """

    exit_code = 70
    """Each subclass has a code of its own: see [Errors and exit codes](errors.md)."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if not isinstance(sys.excepthook, _ExitWithCode):
            sys.excepthook = _ExitWithCode(sys.excepthook)


class UsageError(Error):
    """A bad argument, setting or call. Unless another worker made it, the job is still usable."""

    exit_code = 64


class DataError(Error):
    """A file or a value is missing, damaged or does not fit, or a checkpoint cannot be written."""

    exit_code = 65


class UnavailableError(Error):
    """A server, a rank, a port or memory is not there, or a server is at one of its limits."""

    exit_code = 69


class PeerLostError(Error):
    """A process of a running job died or fell silent. Running the job again may succeed."""

    exit_code = 75


class ProtocolError(Error):
    """A peer sent something that the protocol does not allow, or is of another release."""

    exit_code = 76


class AccessError(Error):
    """A server does not accept this process's token or key, or lack of one."""

    exit_code = 77


class MismatchError(Error):
    """Workers disagree, or the run does not fit the job's checkpoint.

    They may disagree on the model, the servers, a hyperparameter or the next call.
    """

    exit_code = 78


class StoppedError(Error):
    """``shardstep jobs stop`` has saved the job and ended its run."""

    exit_code = 79


class RemoteError(Error):
    """A remote module raised an exception. Its host goes on serving."""

    exit_code = 1


def type_for(exit_code: int) -> type[Error]:
    """The class that the core's error with this code becomes."""
    return next((cls for cls in Error.__subclasses__() if cls.exit_code == exit_code), Error)


@functools.cache
def _with_runtime_error(cls: type[Error]) -> type[Error]:
    def reduce(error: Error) -> Any:
        return as_runtime_error, (cls(*error.args),)

    return type(
        cls.__name__, (cls, RuntimeError), {"__module__": "shardstep", "__reduce__": reduce}
    )


def as_runtime_error(error: Error) -> Error:
    """The same error, and also a RuntimeError, which is what scripts expect of a backend."""
    cls: type = type(error)
    return error if isinstance(error, RuntimeError) else _with_runtime_error(cls)(*error.args)


class _ExitWithCode:
    """A sys.excepthook that ends the process with an Error's own code, after the usual traceback.

    Each Error puts one around the hooks that are there. An exit from within another library's hook
    would cut that short, and torch.distributed's prints only when the inner ones have returned.
    """

    def __init__(self, inner: Callable[..., Any]) -> None:
        self._inner = inner

    def __call__(
        self, cls: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._inner(cls, error, trace)
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if isinstance(error, Error) and sys.excepthook is self and not interactive:
            raise SystemExit(error.exit_code)
