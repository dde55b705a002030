"""What a framework does to DDP's gradients, done through DistributedOptimizers instead."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from .._errors import UsageError
from .._optimizer import DistributedOptimizer

_pending_norms: weakref.WeakKeyDictionary[optim.Optimizer, list[Tensor]] = (
    weakref.WeakKeyDictionary()
)


class PendingNorm(Tensor):
    """A gradient norm that the next step will measure. That step makes it a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UsageError(
            "the servers measure the gradient norm during optimizer.step(), so read it after "
            'that. To have it before, pass step_on="workers".'
        )


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _owners(
    optimizers: Iterable[DistributedOptimizer], parameters: Iterable[Tensor]
) -> list[DistributedOptimizer]:
    wanted = set(parameters)
    return [each for each in optimizers if not wanted.isdisjoint(parameters_of(each))]


@contextlib.contextmanager
def no_sync(optimizers: Iterable[DistributedOptimizer], model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in _owners(optimizers, model.parameters()):
            stack.enter_context(optimizer.no_sync())
        yield


def average(optimizers: Iterable[DistributedOptimizer], parameters: Iterable[Tensor]) -> None:
    """Makes ``.grad`` the average, as stock clipping expects. That costs a round trip."""
    for optimizer in _owners(optimizers, parameters):
        if optimizer.job.step_on == "servers":
            optimizer.average_gradients()


def clip_on_servers(
    optimizers: Iterable[DistributedOptimizer],
    parameters: Sequence[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Tensor | None:
    """Has the next step clip, and returns the norm that it will measure.

    The servers take the 2-norm of one whole optimizer's gradients. For anything else this only
    averages them, and returns None: the caller must then clip.
    """
    owners = _owners(optimizers, parameters)
    trained = {p for owner in owners for p in parameters_of(owner) if p.requires_grad}
    _refuse_strays(p for p in parameters if p not in trained)
    is_whole = len(owners) == 1 and trained.issubset(parameters)
    if not (is_whole and float(norm_type) == 2 and owners[0].job.step_on == "servers"):
        average(owners, parameters)
        return None
    owners[0].clip_grad_norm_(max_norm)
    return _norm_of_next_step(owners[0], parameters[0].device)


def _refuse_strays(strays: Iterable[Tensor]) -> None:
    for parameter in strays:
        if parameter.requires_grad and parameter.grad is not None:
            raise UsageError(
                f"clipping covers a parameter of shape {list(parameter.shape)} that is in no "
                "optimizer, so its gradient is not averaged. Freeze it with requires_grad_(False)."
            )


def _norm_of_next_step(optimizer: DistributedOptimizer, device: torch.device) -> Tensor:
    if optimizer not in _pending_norms:
        _pending_norms[optimizer] = []
        optimizer.register_step_post_hook(_fill_norms)
    norm = torch.empty((), dtype=torch.float32, device=device)
    norm.__class__ = PendingNorm
    _pending_norms[optimizer].append(norm)
    return norm


def _fill_norms(optimizer: Any, *_: object) -> None:
    while norms := _pending_norms.get(optimizer):
        norm = norms.pop()
        norm.__class__ = Tensor
        measured = optimizer.job.grad_norm  # None if the script dropped the batch that it clipped.
        norm.fill_(math.nan if measured is None else measured)


def refuse_loss_scaling(optimizer: DistributedOptimizer) -> None:
    """For a framework that has a GradScaler, which would see only this rank's gradients."""
    if optimizer.job.step_on == "servers":
        raise UsageError(
            "the framework's float16 loss scaling needs the averaged gradient on every rank, and "
            'this optimizer steps on the servers. Use bfloat16, or pass step_on="workers".'
        )
