"""The optimizer that a training script switches to."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, NoReturn

import torch
from torch import nn, optim

from . import _core
from ._errors import UsageError, exit_with_error_codes
from ._job import Job
from ._model import Model, optimizer_name
from ._state import StateBridge, StateDict


def _leave(replica: _core.Replica, model: Model, state: StateBridge) -> None:
    replica.abandon("exited without calling close()")
    model.unhook()
    state.unhook()


def _options(**values: object) -> _core.Options:
    options = _core.Options()
    for name, value in values.items():
        try:
            setattr(options, name, value)
        except TypeError:
            raise UsageError(f"{name} is {value!r}, which is not of its type or range.") from None
    return options


class DistributedOptimizer(optim.Optimizer):
    """Trains a model with the other workers of a job, with the results that DDP would give.

    The servers run ``optimizer`` and hold its state. The model is not wrapped. The constructor
    returns once every rank has arrived, with rank 0's weights, buffers and optimizer state in
    force, or a checkpoint's. Every rank makes the same calls in the same order, except where one
    says otherwise.

    Args:
        model: Holds every parameter that ``optimizer`` has or will have.
        optimizer: A ``torch.optim.SGD``, ``Adam``, ``AdamW``, ``Adagrad`` or ``RMSprop``. The two
            share their ``param_groups``, so a scheduler may be built on either.
        name: Tells apart two optimizers of one script. Each is a job of its own, "JOB/NAME".
        servers: "host:port,host:port" or a list, in the same order on every worker.
            Default: SHARDSTEP_SERVERS.
        job: Workers that give the same name train together. Default: SHARDSTEP_JOB, or "default".
        rank: Default: ``shardstep.rank()``.
        world_size: Default: ``shardstep.world_size()``.
        timeout: Seconds to wait for the job to start, and for a silent peer. Waiting for a peer
            that is alive has no limit. Default: SHARDSTEP_TIMEOUT, or 60.
        chunk_bytes: The most bytes in one message. Results do not depend on it.
            Default: SHARDSTEP_CHUNK_BYTES, or 1 MiB.
        broadcast_buffers: Whether every worker gets rank 0's buffers, at the start and each step.
        local_frozen: Keeps the parameters that are frozen now off the servers. Workers then only
            compare hashes of them, and they can never be trained.
        resume: If the servers have a checkpoint of the job, "allow" resumes from it and says so,
            and "never" refuses to. "must" refuses to start without one.
            Default: SHARDSTEP_RESUME, or "allow".
        checkpoint_every: Steps between checkpoints; 0 is never.
            Default: SHARDSTEP_CHECKPOINT_EVERY, or 0.
        checkpoint_seconds: The most seconds between checkpoints; 0 is no limit.
            Default: SHARDSTEP_CHECKPOINT_SECONDS, or 600.
        checkpoint_keep: How many stay on disk. Default: SHARDSTEP_CHECKPOINT_KEEP, or 3.
    """

    # Makes a stock GradScaler call step() even after an overflow, so that step() can refuse it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        *,
        name: str = "",
        servers: str | Sequence[str] | None = None,
        job: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
        chunk_bytes: int | None = None,
        broadcast_buffers: bool = True,
        local_frozen: bool = False,
        resume: str | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float | None = None,
        checkpoint_keep: int | None = None,
    ) -> None:
        exit_with_error_codes()
        adapter = Model(model, optimizer, with_buffers=broadcast_buffers)
        kind = optimizer_name(optimizer)
        # The base class insists on making groups of its own, which are then dropped.
        self._stock: Any = SimpleNamespace()
        super().__init__([{"params": []}], optimizer.defaults)
        self._stock = optimizer
        # One set of hooks, so that it does not matter on which of the two a script puts one.
        vars(self).update({k: v for k, v in vars(optimizer).items() if k.endswith("_hooks")})

        if servers is not None and not isinstance(servers, str):
            servers = ",".join(servers)
        options = _options(
            name=name,
            servers=servers,
            job=job,
            rank=rank,
            world_size=world_size,
            timeout=timeout,
            chunk_bytes=chunk_bytes,
            broadcast_buffers=broadcast_buffers,
            local_frozen=local_frozen,
            resume=resume,
            checkpoint_every=checkpoint_every,
            checkpoint_seconds=checkpoint_seconds,
            checkpoint_keep=checkpoint_keep,
        )
        self._replica = _core.Replica(options, kind, adapter)
        self.job = Job(self._replica)
        """This worker's view of the job."""
        state = StateBridge(optimizer, adapter, self._replica)
        adapter.hook(self._replica)
        self._leave = weakref.finalize(self, _leave, self._replica, adapter, state)

    # A property, because load_state_dict() rebinds the wrapped optimizer's list.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = self._stock.param_groups
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._stock.param_groups = groups

    def step(self, closure: Callable[[], Any] | None = None, *, samples: int | None = None) -> Any:
        """Steps with the gradients averaged over all ranks, and installs the new weights.

        Each ``.grad`` stays this rank's own. With ``samples=n`` the loss is a sum over n items,
        and the step divides by the total over all ranks. Returns what ``closure`` returns.
        """
        if hasattr(self, "found_inf"):
            del self.found_inf
            raise UsageError(
                "torch.amp.GradScaler sees only this rank's gradients, so ranks would disagree on "
                "overflows and on the scale. Use shardstep.GradScaler."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._replica.take_step(None if samples is None else int(samples))
        self._stock._opt_called = True  # Or a scheduler built on it warns that it never stepped.
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._replica.forget_gradients()
        self._stock.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside it backward sends nothing. That saves traffic, and changes no result."""
        was_holding = self._replica.hold_gradients(True)
        try:
            yield
        finally:
            self._replica.hold_gradients(was_holding)

    def clip_grad_norm_(self, max_norm: float) -> None:
        """Makes the next step clip the averaged gradient. Its norm is then ``job.grad_norm``."""
        self._replica.clip(float(max_norm))

    def average_gradients(self, *, samples: int | None = None) -> None:
        """Writes the averaged gradients into ``.grad``, as DDP's backward does.

        The next step applies them as the script then leaves them, so any tool for gradients works,
        for one more round trip. ``samples`` is as for ``step()``; give it to one of the two.
        """
        self._replica.average_gradients(None if samples is None else int(samples))

    def state_dict(self) -> StateDict:
        """The servers' state in the wrapped optimizer's format. One rank alone may call it."""
        self._refuse_after_close()
        state: StateDict = self._stock.state_dict()
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes the settings of ``state_dict``, and makes rank 0's state the servers'."""
        self._refuse_after_close()
        self._stock.load_state_dict(state_dict)

    def _refuse_after_close(self) -> None:
        if not self._leave.alive:
            raise UsageError("the optimizer's state ended with its job. Use it before close().")

    def close(self) -> None:
        """Joins, and returns once every rank has and the final weights are saved and installed."""
        if self._leave.alive:
            self._replica.close()
            self._leave()

    def __enter__(self) -> "DistributedOptimizer":
        return self

    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._replica.abandon(f"raised {error!r}")
            self._leave()

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a DistributedOptimizer belongs to one process and cannot be pickled or copied. Save "
            "its state_dict(), and make one inside each worker."
        )
