"""One call of a process group, as transfers of contiguous memory."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._connection import Transfer
from ._core import Combiner
from ._errors import UsageError, as_runtime_error

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_BITS = (*_INTEGERS, torch.bool)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
# Each operation's combiner, and the dtypes that it is for.
_OPERATIONS = {
    "SUM": (Combiner.Sum, _FLOATS + _BITS + _COMPLEX),
    "AVG": (Combiner.Sum, _FLOATS + _INTEGERS + _COMPLEX),
    "PRODUCT": (Combiner.Product, _FLOATS + _BITS),
    "MIN": (Combiner.Min, _FLOATS + _BITS),
    "MAX": (Combiner.Max, _FLOATS + _BITS),
    "BAND": (Combiner.And, _BITS),
    "BOR": (Combiner.Or, _BITS),
    "BXOR": (Combiner.Xor, _BITS),
}


def refusal(text: str) -> Exception:
    return as_runtime_error(UsageError(text))


def unsupported(what: str) -> Exception:
    return refusal(
        f'the backend "shardstep" does not support {what}. For that call, make a group with '
        'new_group(backend="gloo").'
    )


def operation_name(operation: Any) -> str:
    for name in _OPERATIONS:
        if operation == getattr(dist.ReduceOp, name):
            return name
    raise unsupported(f"ReduceOp.{operation.op.name}")


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} {_name_of(tensor.dtype)}"


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


class CollectiveCall:
    """Collects a call's transfers, and the copies that are due once they are done.

    Every rank makes the same calls on it, also for transfers that it has no part in. Ranks are the
    group's own, and `members` gives the connection's for them.
    """

    def __init__(self, what: str, rank: int, members: Sequence[int], where: str) -> None:
        self.what = what
        self.transfers: dict[int, Transfer] = {}
        self.numbers = 0
        self._rank = rank
        self._members = members
        self._where = where
        self._device: torch.device | None = None
        self._stream: Any = None
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._sums: list[Tensor] = []

    @property
    def device(self) -> torch.device:
        return self._device or torch.device("cpu")

    def _check(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise unsupported(f"{self.what} of a tensor that is sparse or quantized")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise unsupported(f"{self.what} of a {type(tensor).__name__}")
        if tensor.device.type not in ("cpu", "cuda"):
            raise unsupported(f"{self.what} of a tensor on {tensor.device}")
        if self._device is None:
            self._device = tensor.device
            self._stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        elif tensor.device != self._device:
            raise refusal(f"{self.what} has tensors on {self._device} and on {tensor.device}.")

    def _read(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        self._check(tensor)
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def _write(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        self._check(tensor)
        if _is_plain(tensor):
            return tensor
        self._copies.append((tensor, tensor.new_empty(tensor.shape)))
        return self._copies[-1][1]

    def _require_like(self, tensor: Tensor, like: Tensor, times: int = 1) -> None:
        if tensor.dtype != like.dtype or tensor.numel() != times * like.numel():
            raise refusal(
                f"{self.what} has a tensor of {describe(tensor)} where it needs "
                f"{times * like.numel()} {_name_of(like.dtype)}."
            )

    def _add(self, detail: str, members: Sequence[int] | None = None, **fields: Any) -> None:
        what = f"{self.what}{detail}{self._where}"
        members = self._members if members is None else members
        everybody = not self._where and members is self._members
        self.transfers[self.numbers] = Transfer(
            what, () if everybody else sorted(members), **fields
        )
        self.numbers += 1

    def meet(self) -> None:
        self._add("")

    def reduce(
        self, tensor: Tensor, output: Tensor | None, operation: str, residual: Tensor | None = None
    ) -> None:
        combiner, dtypes = _OPERATIONS[operation]
        if tensor.dtype not in dtypes:
            raise unsupported(f"ReduceOp.{operation} of {_name_of(tensor.dtype)}")
        if output is not None:
            self._require_like(output, tensor)
            if operation == "AVG":
                self._sums.append(output)
        self._add(
            f" of {describe(tensor)} with {operation}",
            input=self._read(tensor),
            output=self._write(output),
            nbytes=tensor.nbytes,
            combiner=combiner,
            dtype=_name_of(tensor.dtype.to_real()),
            residual=residual if combiner == Combiner.Sum else None,
        )

    def broadcast(self, tensor: Tensor, root: int) -> None:
        is_root = root == self._rank
        self._add(
            f" of {describe(tensor)} from rank {self._members[root]}",
            input=self._read(tensor if is_root else None),
            output=self._write(None if is_root else tensor),
            nbytes=tensor.nbytes,
        )

    def gather(self, tensor: Tensor, outputs: Tensor | Sequence[Tensor] | None) -> None:
        """`outputs` are one for each rank, or one for all of them."""
        size = len(self._members)
        whole = outputs if isinstance(outputs, Tensor) else None
        if isinstance(outputs, Tensor) and list(self._members) == sorted(self._members):
            self._require_like(outputs, tensor, size)
        elif outputs is not None:
            parts = self.split(outputs) if isinstance(outputs, Tensor) else outputs
            whole = tensor.new_empty((size, tensor.numel()))
            # The servers go by the connection's ranks.
            row_of = {member: row for row, member in enumerate(sorted(self._members))}
            for member, part in zip(self._members, self.one_for_each(parts), strict=True):
                self._require_like(part, tensor)
                self._copies.insert(0, (part, whole[row_of[member]].view(part.shape)))
        self._add(
            f" of {describe(tensor)}",
            input=self._read(tensor),
            output=self._write(whole),
            nbytes=tensor.nbytes,
            inputs=size,
        )

    def move(self, source: int, target: int, sent: Tensor | None, received: Tensor | None) -> None:
        """Between two ranks. The first needs `sent`, and the second `received`."""
        sent = sent if source == self._rank else None
        received = received if target == self._rank else None
        tensor = received if sent is None else sent
        if tensor is None:
            self.numbers += 1
        elif sent is not None and received is not None:
            self._require_like(received, sent)
            self._check(received)
            self._copies.insert(0, (received, sent.detach().reshape(received.shape).clone()))
            self.numbers += 1
        else:
            ends = self._members[source], self._members[target]
            self._add(
                f" of {describe(tensor)} from rank {ends[0]} to rank {ends[1]}",
                ends,
                input=self._read(sent),
                output=self._write(received),
                nbytes=tensor.nbytes,
            )

    def exchange(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
        """From each rank to each."""
        size, rank = len(self._members), self._rank
        sent, received = self.one_for_each(sent), self.one_for_each(received)
        for shift in range(size):
            first = self.numbers
            for source in sorted({rank, (rank - shift) % size}):
                target = (source + shift) % size
                self.numbers = first + source
                self.move(source, target, sent[target], received[source])
            self.numbers = first + size

    def one_for_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != len(self._members):
            raise refusal(
                f"{self.what} has a list of {len(tensors)} tensors for {len(self._members)} ranks."
            )
        return tensors

    def split(self, tensor: Tensor, rows: Sequence[int] = (), written: bool = True) -> list[Tensor]:
        """Into a part for each rank: equal ones, unless their `rows` are given."""
        whole: Any = self._write(tensor) if written else self._read(tensor)
        size = len(self._members)
        if sum(rows) != len(tensor) if rows else tensor.numel() % size != 0:
            raise refusal(
                f"{self.what} cannot split a tensor of shape {list(tensor.shape)} into "
                f"{list(rows) if rows else f'{size} equal parts'}."
            )
        whole = whole.detach()
        return list(whole.split(list(rows)) if rows else whole.view(size, whole.numel() // size))

    def finish(self) -> None:
        """On any thread, once the transfers are done."""
        if not self._copies and not self._sums:
            return
        on_stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        # Through .data, since a collective is no edit to autograd.
        with on_stream, torch.inference_mode():
            for target, source in self._copies:
                target.data.copy_(source)
            for total in self._sums:
                rounding = "trunc" if total.dtype in _INTEGERS else None  # As NCCL does.
                total.data.div_(len(self._members), rounding_mode=rounding)
        if self._stream:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
