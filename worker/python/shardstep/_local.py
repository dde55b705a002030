"""mode="local": a worker that steps by itself, and may be a group of ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim

from . import _core
from ._errors import Error, PeerLostError, UsageError, type_for
from ._replica import Replica


class LocalReplica(Replica):
    """Its gradients are its own, so the core hears nothing of them."""

    def __init__(self, model: nn.Module, optimizer: optim.Optimizer, with_buffers: bool) -> None:
        super().__init__(model, optimizer, with_buffers)
        self._was_frozen = [not parameter.requires_grad for parameter in self.parameters]
        self.written: set[int] = set()
        """The parameters that the core has changed, until an Island passes them on."""

    def hook(self, core: _core.WorkerCore) -> None:
        self._guard_optimizer()

    def gradients(self) -> list[Tensor | None]:
        """The core only looks for parameters that have thawed."""
        return [
            p.grad if frozen else None
            for p, frozen in zip(self.parameters, self._was_frozen, strict=True)
        ]

    def mark_written(self, indices: list[int]) -> None:
        super().mark_written(indices)
        self.written.update(indices)


def place_of_island(group: dist.ProcessGroup) -> dict[str, int]:
    """Its rank and world size as a worker, if torch's world is cut into islands of its size."""
    count = dist.get_world_size() // group.size()
    rank = min(dist.get_global_rank(group, 0) // group.size(), count - 1)
    return {"rank": rank, "world_size": count}


class Island:
    """Stands in for the core on every rank of a DDP group that is one worker of the job.

    Only the first rank has a real core. After each call that may change the job's step or the
    weights, it tells the others what has changed, or what has gone wrong.
    """

    step_on = "workers"
    is_elastic = is_fixed = is_in_hook = skipped = False
    grad_norm: float | None = None

    def __init__(
        self, options: _core.Options, model: LocalReplica, group: dist.ProcessGroup
    ) -> None:
        self._model = model
        self._group = group
        self._first = dist.get_global_rank(group, 0)
        self._device = model.parameters[0].device if model.parameters else torch.device("cpu")
        self._core: _core.WorkerCore | None = None
        self._max_norm: float | None = None
        self.step = 0
        with self._sharing():
            if group.rank() == 0:
                self._core = _core.WorkerCore(options, "OnWorkers", model)
                self._core.set_island_size(group.size())
        core = self._core
        facts = core and (core.name, core.rank, core.world_size, core.resumed)
        self.name, self.rank, self.world_size, self.resumed = self._share_object(facts)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._core is None:
            raise UsageError(f"only the first rank of an island has the job's {name}.")
        return getattr(self._core, name)

    def _share_object(self, value: object) -> Any:
        values = [value]
        dist.broadcast_object_list(values, self._first, self._group)
        return values[0]

    def _share_tensor(self, tensor: Tensor) -> None:
        plain = tensor.contiguous()
        dist.broadcast(plain, self._first, self._group)
        if plain is not tensor:
            tensor.copy_(plain)

    @contextlib.contextmanager
    def _sharing(self) -> Iterator[None]:
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        written = sorted(self._model.written)
        self._model.written.clear()
        step = self._core.step if self._core else 0
        news = torch.tensor([failure is not None, step, len(written)], device=self._device)
        self._share_tensor(news)
        has_failed, self.step, count = news.tolist()
        if has_failed:
            code = failure.exit_code if isinstance(failure, Error) else PeerLostError.exit_code
            code, text = self._share_object((code, str(failure)))
            raise failure or type_for(code)(text)
        if count:
            changed = [self._model.parameters[index] for index in self._share_object(written)]
            for tensor in (*changed, *self._model.buffers.now().values()):
                self._share_tensor(tensor.data)

    def _on_first_rank(self, call: Callable[[_core.WorkerCore], object]) -> None:
        if self._core is not None:
            call(self._core)

    # What the core would do to the gradients is done here, so that it is the same on every rank.

    def clip(self, max_norm: float) -> None:
        self._max_norm = max_norm

    def unscale(self, loss_scale: float) -> None:
        raise UsageError("an island's gradients are DDP's. Use torch.amp.GradScaler.")

    def prepare_gradients(self, samples: int | None) -> bool:
        if samples is not None:
            raise UsageError(
                "an island's gradients are DDP's, which has no samples=. Use a mean loss."
            )
        max_norm, self._max_norm, self.grad_norm = self._max_norm, None, None
        if max_norm is not None:
            self.grad_norm = float(nn.utils.clip_grad_norm_(self._model.optimized(), max_norm))
        return True

    def end_local_step(self, skipped: bool) -> None:
        self.skipped = skipped
        with self._sharing():
            self._on_first_rank(lambda core: core.end_local_step(skipped))

    def close(self) -> None:
        with self._sharing():
            self._on_first_rank(lambda core: core.close())

    def checkpoint(self) -> None:
        self._on_first_rank(lambda core: core.checkpoint())

    def abandon(self, did: str) -> None:
        self._on_first_rank(lambda core: core.abandon(did))

    def disown_resumption(self) -> None:
        self._on_first_rank(lambda core: core.disown_resumption())

    def drop(self) -> None:
        self._on_first_rank(lambda core: core.drop())

    def _do_nothing(self, *_: object) -> bool:
        return False

    begin_local_step = finish_step = forget_gradients = _do_nothing
    has_run_backward = hold_gradients = on_group_added = _do_nothing
