"""A worker's place in its job."""

import weakref
from typing import Any, Protocol

from torch import optim

from . import _core, _plain_data
from ._errors import UsageError


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def rank() -> int:
    """This worker's rank: from RANK, else from Slurm's or Kubernetes' variables, else 0."""
    return _core.rank()


def world_size() -> int:
    """The number of workers: from WORLD_SIZE, else from Slurm's variables, else 1."""
    return _core.world_size()


class Job:
    """One worker's view of the job that it trains in. It is ``DistributedOptimizer.job``."""

    def __init__(self, replica: _core.Replica) -> None:
        self._replica = replica
        self._registered: dict[str, Stateful] = {}

    @property
    def name(self) -> str:
        return self._replica.name

    @property
    def rank(self) -> int:
        return self._replica.rank

    @property
    def world_size(self) -> int:
        return self._replica.world_size

    @property
    def step(self) -> int:
        """Steps done so far, restored and skipped ones included."""
        return self._replica.step

    @property
    def resumed(self) -> bool:
        """Whether this run began from a checkpoint of an earlier one."""
        return self._replica.resumed

    @property
    def skipped(self) -> bool:
        """Whether the last step changed no parameter, because a gradient was not finite."""
        return self._replica.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's averaged gradient before clipping, if that step clipped."""
        return self._replica.grad_norm

    def digest(self) -> str:
        """A hash of this worker's parameters and buffers, to compare across workers."""
        return self._replica.digest()

    def join(self) -> None:
        """Says that this worker is out of data.

        It adds nothing to the others' steps, which still divide by the world size, and returns
        with the latest weights once every worker has joined.
        """
        self._replica.join()

    def push_weights(self) -> None:
        """Makes rank 0's parameters and buffers everybody's. Every rank calls it, between steps."""
        self._replica.push_weights()

    def checkpoint(self) -> None:
        """Returns once this step is durable on every server, or raises DataError.

        One rank alone may call it. With registered state it then waits for the others' next call.
        """
        self._replica.checkpoint()

    def register_state(self, name: str, obj: Stateful) -> None:
        """Keeps this rank's ``obj.state_dict()`` in each checkpoint, and restores it now.

        The state that goes with a step is that at the next ``step()``, ``checkpoint()`` or
        ``close()``. It must be plain data: numbers, text, containers and tensors.
        """
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise UsageError(
                f'"{name}" is a {type(obj).__name__}, which has no state_dict() and '
                "load_state_dict(). Wrap it in an object that has both."
            )
        if isinstance(obj, optim.Optimizer):
            raise UsageError(f'"{name}" is an optimizer, whose state is in checkpoints already.')
        # The garbage collector cannot see through the core, and a scheduler refers back to it.
        job = weakref.proxy(self)
        if name in self._registered:
            raise UsageError(f'a state named "{name}" is already registered.')
        self._registered[name] = obj
        try:
            self._replica.register_state(
                name,
                lambda: _plain_data.encode(job._registered[name].state_dict(), name),
                lambda state: obj.load_state_dict(_plain_data.decode(state, name)),
            )
        except BaseException:
            del self._registered[name]
            raise

    def __repr__(self) -> str:
        return f"<Job {self.name!r}: rank {self.rank} of {self.world_size}, step {self.step}>"
