"""A worker's place in its job."""

from . import _core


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
        """Steps done so far, skipped ones included."""
        return self._replica.step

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

    def __repr__(self) -> str:
        return f"<Job {self.name!r}: rank {self.rank} of {self.world_size}, step {self.step}>"
