"""What travels to and from a remote module, and how autograd follows it.

The core takes a value as a list of nodes, each container before what it holds. A node is a kind, as
in worker/core/remote/call_messages.fbs, and a number, bytes, or a tensor's description.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _core
from ._errors import UsageError

Node = tuple[int, Any]
Gradients = Sequence[Tensor | None]

_NOTHING, _BOOL, _INT, _FLOAT, _TEXT, _BYTES, _TENSOR, _TUPLE, _LIST, _DICT = range(10)


def _tensor_node(tensor: Tensor) -> Node:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise UsageError(_core.cannot_travel("a sparse, nested or meta tensor"))
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UsageError(_core.cannot_travel(f"a {type(tensor).__name__}"))
    plain = tensor
    if tensor._is_zerotensor():  # It has no memory.
        plain = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    elif not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    requires_grad = tensor.requires_grad and torch.is_grad_enabled()
    return _TENSOR, (str(tensor.dtype).removeprefix("torch."), tensor.shape, requires_grad, plain)


def _add(value: Any, nodes: list[Node], tensors: list[Tensor], depth: int) -> None:
    if isinstance(value, Tensor):
        nodes.append(_tensor_node(value))
        tensors.append(value)
    elif isinstance(value, tuple | list | dict):
        if depth >= _core.deepest_value:
            raise UsageError(_core.cannot_travel("a value that is nested so deeply"))
        items = [x for pair in value.items() for x in pair] if isinstance(value, dict) else value
        kind = _TUPLE if isinstance(value, tuple) else _LIST if isinstance(value, list) else _DICT
        nodes.append((kind, len(items)))
        for item in items:
            _add(item, nodes, tensors, depth + 1)
    elif value is None:
        nodes.append((_NOTHING, 0))
    elif isinstance(value, int):
        nodes.append((_BOOL if isinstance(value, bool) else _INT, int(value)))
    elif isinstance(value, float):
        nodes.append((_FLOAT, float(value)))
    elif isinstance(value, str):
        nodes.append((_TEXT, value.encode(errors="surrogateescape")))
    elif isinstance(value, bytes):
        nodes.append((_BYTES, value))
    else:
        raise UsageError(_core.cannot_travel(f"a {type(value).__qualname__}"))


def flatten(value: Any) -> tuple[list[Node], list[Tensor]]:
    """The nodes of a value, and its tensors."""
    nodes: list[Node] = []
    tensors: list[Tensor] = []
    _add(value, nodes, tensors, 0)
    return nodes, tensors


def _build(nodes: Iterator[Node], tensors: Iterator[Tensor]) -> Any:
    kind, content = next(nodes)
    if kind == _TENSOR:
        return next(tensors)
    if kind >= _TUPLE:
        items = [_build(nodes, tensors) for _ in range(content)]
        if kind == _DICT:
            return dict(zip(items[::2], items[1::2], strict=True))
        return tuple(items) if kind == _TUPLE else items
    if kind == _TEXT:
        return content.decode(errors="surrogateescape")
    return None if kind == _NOTHING else bool(content) if kind == _BOOL else content


def build(
    nodes: list[Node],
    device: torch.device | None = None,
    attach: Callable[[list[Tensor]], Sequence[Tensor]] | None = None,
) -> Any:
    """The value that has arrived. `attach` puts the tensors that require a gradient in a graph."""
    tensors: list[Tensor] = []
    places = []
    for kind, content in nodes:
        if kind != _TENSOR:
            continue
        name, shape, requires_grad, memory = content
        dtype = vars(torch)[name]
        if memory is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            tensor = torch.frombuffer(memory, dtype=dtype).view(shape).detach()
        if requires_grad:
            places.append(len(tensors))
        tensors.append(tensor if device is None else tensor.to(device))
    if places and attach is not None:
        for place, tensor in zip(places, attach([tensors[i] for i in places]), strict=True):
            tensors[place] = tensor
    return _build(iter(nodes), iter(tensors))


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outputs: list[Tensor], on_backward: Callable[[Gradients], Gradients], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward = on_backward
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.on_backward(gradients)


def bridge(
    inputs: Sequence[Tensor], outputs: list[Tensor], on_backward: Callable[[Gradients], Gradients]
) -> Sequence[Tensor]:
    """Has autograd take `outputs` as made from `inputs`, and ask `on_backward` for the way back."""
    attached: Sequence[Tensor] = _Bridge.apply(outputs, on_backward, *inputs)
    return attached


def make_anchor() -> Tensor:
    """A leaf that gets no gradient, and only makes autograd follow what is made from it."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
