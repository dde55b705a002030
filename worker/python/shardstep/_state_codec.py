"""Registered state as bytes. Loading it builds only the types named here, and runs no code.

The bytes are one line of JSON, and then the contents of tensors, arrays and bytes. Whatever JSON
has no form for is an object with one key, which names the type.
"""

import json
import sys
from collections import Counter, OrderedDict, deque
from typing import Any

import torch

from ._errors import DataError, UsageError

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


class _Encoder:
    def __init__(self) -> None:
        self.blobs = bytearray()

    def _blob(self, data: bytes | bytearray) -> list[int]:
        self.blobs += data
        return [len(self.blobs) - len(data), len(data)]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.copy_(tensor.detach().reshape(-1))
        data = bytearray(flat.nbytes)
        if data:
            torch.frombuffer(data, dtype=torch.uint8).copy_(flat.view(torch.uint8))
        return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), self._blob(data)]

    def encode(self, value: Any, path: str) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return value
        if cls is list or cls is deque or cls in _SEQUENCES.values():
            items = [self.encode(item, f"{path}[{i}]") for i, item in enumerate(value)]
            if cls is deque:
                return {"deque": [items, value.maxlen]}
            return items if cls is list else {cls.__name__: items}
        if cls in _MAPPINGS.values():
            pairs = [
                [self.encode(key, f"a key of {path}"), self.encode(item, f"{path}[{key!r}]")]
                for key, item in value.items()
            ]
            return {cls.__name__: pairs}
        if cls is bytes:
            return {"bytes": self._blob(value)}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return {"tensor": self._tensor(value)}
        numpy = sys.modules.get("numpy")
        if (
            numpy
            and isinstance(value, numpy.ndarray | numpy.generic)
            and value.dtype.kind in "biufc"
        ):
            tag = "ndarray" if isinstance(value, numpy.ndarray) else "numpy"
            return {tag: [value.dtype.str, list(value.shape), self._blob(value.tobytes())]}
        raise UsageError(
            f"{path} is a {cls.__name__}, and a checkpoint holds only data: None, numbers, text, "
            "bytes, lists, tuples, sets, dicts, tensors and NumPy arrays."
        )


def encode(value: Any, name: str) -> bytes:
    encoder = _Encoder()
    tree = encoder.encode(value, f'the state of "{name}"')
    return json.dumps(tree, separators=(",", ":")).encode() + b"\n" + encoder.blobs


def _build(tag: str, content: Any, blobs: bytes) -> Any:
    def blob(place: list[int]) -> bytearray:
        return bytearray(blobs[place[0] : place[0] + place[1]])

    if tag in _SEQUENCES:
        return _SEQUENCES[tag](content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    if tag == "deque":
        return deque(*content)
    if tag == "bytes":
        return bytes(blob(content))
    dtype, shape, place = content
    if tag == "tensor":
        dtype = vars(torch)[dtype]
        if not place[1]:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(blob(place), dtype=dtype).reshape(shape).clone()
    if tag in ("ndarray", "numpy"):
        import numpy  # Only a state that came from NumPy needs it.

        array = numpy.frombuffer(blob(place), dtype=dtype).reshape(shape)
        return array if tag == "ndarray" else array[()]
    raise ValueError(f"unknown type {tag!r}")


def decode(data: bytes, name: str) -> Any:
    text, _, blobs = data.partition(b"\n")
    try:
        return json.loads(text, object_hook=lambda tagged: _build(*tagged.popitem(), blobs))
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise DataError(
            f'the saved state of "{name}" is not one that Python\'s register_state() wrote: {error}'
        ) from error
