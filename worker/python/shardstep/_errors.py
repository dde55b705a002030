"""The errors that Shardstep raises, and the exit codes that go with them."""

import functools
import sys
from types import TracebackType


class Error(Exception):
    """The base of every error that Shardstep raises.

    A script that does not catch one exits with its ``exit_code``, which follows sysexits.h.
    """

    exit_code = 70


class UsageError(Error):
    """A bad argument, setting or call. Unless another worker made it, the job is still usable."""

    exit_code = 64


class DataError(Error):
    """A file or a value is damaged, or is not what it should be."""

    exit_code = 65


class UnavailableError(Error):
    """Something that the job needs is not there: a server, a rank, memory."""

    exit_code = 69


class PeerLostError(Error):
    """A process of a running job died or fell silent. Running the job again may succeed."""

    exit_code = 75


class ProtocolError(Error):
    """A peer sent something that the protocol does not allow."""

    exit_code = 76


class AccessError(Error):
    """A server does not accept this process's token or key, or lack of one."""

    exit_code = 77


class MismatchError(Error):
    """Workers disagree: on the model, the cluster, a hyperparameter or the next call."""

    exit_code = 78


class RemoteError(Error):
    """A remote module raised an exception. Its host goes on serving."""

    exit_code = 1


def type_for(exit_code: int) -> type[Error]:
    """The class that the core's error with this code becomes."""
    return next((cls for cls in Error.__subclasses__() if cls.exit_code == exit_code), Error)


@functools.cache
def exit_with_error_codes() -> None:
    """Makes an uncaught Error end the process with its own code, after the usual traceback."""
    previous = sys.excepthook

    def hook(cls: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(cls, error, trace)
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if isinstance(error, Error) and not interactive:
            raise SystemExit(error.exit_code)

    sys.excepthook = hook
