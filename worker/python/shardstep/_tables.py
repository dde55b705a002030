"""Embedding tables that live only on the servers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from . import _core
from ._errors import UsageError


class Binding:
    """A table's place in a job. A copy of the model shares it, and a pickle has none."""

    def __init__(self) -> None:
        self.core: _core.WorkerCore | None = None
        self.index = 0

    def __deepcopy__(self, memo: object) -> "Binding":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, ()


def _report_gradient(core: _core.WorkerCore, index: int, ids: Tensor, rows: Tensor) -> None:
    gradient, rows.grad = rows.grad, None
    if gradient is not None:
        core.on_row_gradient(index, ids, gradient.contiguous())


class Table(nn.Module):
    """What Embedding and EmbeddingBag have in common. Embedding describes the arguments."""

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        optimizer: str = "adagrad",
        lr: float = 0.01,
        eps: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        lr_decay: float = 0,
        initial_accumulator_value: float = 0,
        init_std: float = 1,
        seed: int = 0,
        **others: object,
    ) -> None:
        super().__init__()
        if others:
            raise UsageError(_core.unsupported_embedding_option(str(name), next(iter(others))))
        if not (isinstance(name, str) and isinstance(dim, int) and isinstance(optimizer, str)):
            raise UsageError(
                "a table takes a name, the dim of a row, and its optimizer's name as text. It has "
                "no number of rows: any int64 is an id."
            )
        self.name = name
        self.dim = dim
        self.optimizer = optimizer
        self.lr = lr
        self.eps = (1e-8 if optimizer == "sparse_adam" else 1e-10) if eps is None else eps
        self.betas = betas
        self.lr_decay = lr_decay
        self.initial_accumulator_value = initial_accumulator_value
        self.init_std = float(init_std)
        self.seed = seed % 2**64
        self.requires_grad = True
        self._binding = Binding()
        _core.check_table(self)

    def extra_repr(self) -> str:
        """The name, row size and optimizer, for printing the model."""
        return f"{self.name!r}, {self.dim}, optimizer={self.optimizer!r}, lr={self.lr}"

    def requires_grad_(self, requires_grad: bool = True) -> "Table":
        """Freezes or unfreezes the table.

        A parent module's call reaches the table only once the ``DistributedOptimizer`` is made.
        """
        self.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that this worker's rows have had since the last step."""
        if self._binding.core is not None:
            self._binding.core.forget_row_gradients(self._binding.index)

    def _settings(self) -> dict[str, float]:
        names = ("lr", "eps", "lr_decay", "initial_accumulator_value")
        settings = {name: float(getattr(self, name)) for name in names}
        return settings | {"beta1": float(self.betas[0]), "beta2": float(self.betas[1])}

    def _apply_settings(self, settings: dict[str, float]) -> None:
        self.lr, self.eps, self.lr_decay = settings["lr"], settings["eps"], settings["lr_decay"]
        self.betas = (settings["beta1"], settings["beta2"])

    def _worker_core(self) -> _core.WorkerCore:
        if self._binding.core is None:
            raise UsageError(_core.unbound_table(self.name))
        return self._binding.core

    def _on_host(self, ids: Tensor) -> Tensor:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            kind = ids.dtype if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
            raise UsageError(_core.bad_ids(self.name, str(kind)))
        return ids.to("cpu", torch.int64).contiguous()

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's place among some rows, and those rows, on the device of the ids."""
        distinct, places = self._on_host(ids).unique(return_inverse=True)
        rows = torch.empty(len(distinct), self.dim, dtype=torch.float32, device="cpu")
        core, index = self._worker_core(), self._binding.index
        core.read_rows(index, distinct, rows)
        if self.requires_grad and torch.is_grad_enabled():
            report = functools.partial(_report_gradient, core, index, distinct)
            rows.requires_grad_().register_post_accumulate_grad_hook(report)
        return places.to(ids.device), rows.to(ids.device)


class Embedding(Table):
    """Like ``torch.nn.Embedding``, but its rows live on the servers and any int64 is an id.

    Such a module is called a table. It trains with the ``DistributedOptimizer`` whose model it is
    part of, and can be read only while that job is open. A row is stored once it has had a
    gradient. The attributes ``lr``, ``eps``, ``betas`` and ``lr_decay`` may be changed between
    steps.

    Args:
        name: The table's name in checkpoints.
        dim: The float32 values in a row, from 1 to 65,536.
        optimizer: The table's own optimizer: "sgd", "adagrad", "rowwise_adagrad" or "sparse_adam".
        lr: The learning rate. No scheduler reaches it.
        eps: As in ``torch.optim``. Default: 1e-8 for "sparse_adam", and otherwise 1e-10.
        betas: As for ``torch.optim.SparseAdam``.
        lr_decay: As for ``torch.optim.Adagrad``.
        initial_accumulator_value: As for ``torch.optim.Adagrad``, for both Adagrads.
        init_std: A new row is normal noise of this standard deviation.
        seed: Seeds that noise, which otherwise depends only on the name and the row's id.
        **others: Any other argument, such as ``padding_idx``, raises ``UsageError``.
    """

    def forward(self, ids: Tensor) -> Tensor:
        """Returns the row of each int64 or int32 id, on the device of ``ids``."""
        return nn.functional.embedding(*self._look_up(ids))


class EmbeddingBag(Table):
    """Like ``torch.nn.EmbeddingBag``, with its rows on the servers as in [`Embedding`][].

    Args:
        name: The table's name in checkpoints.
        dim: The float32 values in a row, from 1 to 65,536.
        mode: How the rows of a bag are combined: "sum", "mean" or "max".
        include_last_offset: As for ``torch.nn.EmbeddingBag``.
        **settings: The other arguments of ``shardstep.Embedding``.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(name, dim, **settings)
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f'table "{name}" has the mode {mode!r}. Use "sum", "mean" or "max".')
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns one row for each bag. The arguments are as for ``torch.nn.EmbeddingBag``."""
        return nn.functional.embedding_bag(
            *self._look_up(ids),
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
        )
