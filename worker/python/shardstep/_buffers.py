"""A model's buffers, which its forward may rebind, resize, make or drop."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import _state_codec
from ._errors import MismatchError


def _form(buffer: Tensor | None) -> tuple[torch.Size, torch.dtype] | None:
    return None if buffer is None else (buffer.shape, buffer.dtype)


def plain_name(name: str) -> str:
    """Without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


class _Owner(NamedTuple):
    """What is needed of a module. It may itself refer to the optimizer, and so is not kept."""

    buffers: dict[str, Tensor | None]
    transient: set[str]


def _by_prefix(model: nn.Module) -> dict[str, _Owner]:
    """A compiled module comes after its wrapper, and so takes the prefix."""
    return {
        plain_name(f"{name}.".removeprefix(".")): _Owner(
            each._buffers, each._non_persistent_buffers_set
        )
        for name, each in model.named_modules()
    }


class Buffers:
    """Finds the buffers again at each step.

    The job's manifest has each as it was at the start. One that no longer fits that is *resized*,
    as a quantization observer's is by its first forward. The manifest's place then holds a
    stand-in, and the real values travel with the step as plain data.
    """

    def __init__(
        self, model: nn.Module | None, ignored: Container[str], device: torch.device
    ) -> None:
        """Without a `model` there are none. New ones that come from the job go to `device`."""
        self._ignored = ignored
        self._device = device
        self._modules = {} if model is None else _by_prefix(model)
        self._first = {name: (_form(buffer), buffer.device) for name, buffer in self.now().items()}
        self._stand_ins: dict[str, Tensor] = {}

    def now(self) -> dict[str, Tensor]:
        """By name. A buffer that two modules hold is there twice."""
        return {
            prefix + key: buffer
            for prefix, module in self._modules.items()
            for key, buffer in module.buffers.items()
            if buffer is not None and prefix + key not in self._ignored
        }

    def follow_replacements(self, model: nn.Module) -> None:
        """Where one module has taken another's place, its buffers do too."""
        present = {id(module._buffers) for module in model.modules()}
        for prefix, module in _by_prefix(model).items():
            if prefix in self._modules and id(self._modules[prefix].buffers) not in present:
                self._modules[prefix] = module

    def _place(self, name: str) -> tuple[_Owner, str]:
        prefix, dot, key = name.rpartition(".")
        if prefix + dot not in self._modules:
            raise MismatchError(f'the job has a buffer "{name}", and the model has no such module.')
        return self._modules[prefix + dot], key

    def is_transient(self, name: str) -> bool:
        """Whether the model leaves it out of its state_dict()."""
        module, key = self._place(name)
        return key in module.transient

    def _stand_in(self, name: str) -> Tensor:
        form, device = self._first[name]
        if form is not None and name not in self._stand_ins:
            with torch.inference_mode(False):
                self._stand_ins[name] = torch.zeros(form[0], dtype=form[1], device=device)
        return self._stand_ins[name]

    def for_manifest(self, names: list[str]) -> list[Tensor]:
        now = self.now()
        return [
            now[name] if _form(now.get(name)) == self._first[name][0] else self._stand_in(name)
            for name in names
        ]

    def resized(self) -> dict[str, Tensor | None]:
        """Those that are gone are None."""
        now = self.now()
        return {name: None for name in self._first if name not in now} | {
            name: buffer
            for name, buffer in now.items()
            if name not in self._first or _form(buffer) != self._first[name][0]
        }

    # The core calls these two: see worker/core/model/model_adapter.h.

    def pack_resized(self) -> bytes:
        resized = self.resized()
        return _state_codec.encode(resized, "buffers") if resized else b""

    def unpack_resized(self, packed: bytes, rewind: bool) -> None:
        own = self.resized()
        with torch.inference_mode(False):
            given = _state_codec.decode(packed, "buffers") if packed else {}
            for name in own.keys() - given.keys() if rewind else ():
                module, key = self._place(name)
                module.buffers[key] = self._stand_in(name).clone() if name in self._first else None
            for name, value in given.items():
                if name in self._ignored or not self._modules:
                    continue
                if not rewind and name in own and _form(own[name]) != _form(value):
                    raise MismatchError(
                        f'the buffer "{name}" has changed size, and not alike on every rank. To '
                        "let each rank keep its own, list it in the model's "
                        "_ddp_params_and_buffers_to_ignore, or pass broadcast_buffers=False."
                    )
                self._set(name, value)

    def _set(self, name: str, value: Tensor | None) -> None:
        module, key = self._place(name)
        buffer = module.buffers.get(key)
        if value is None or buffer is None:
            module.buffers[key] = None if value is None else value.to(self._device)
        elif _form(buffer) == _form(value) and not buffer.is_inference():
            buffer.data.copy_(value)  # As DDP, it leaves the version count alone.
        else:
            module.buffers[key] = value.to(buffer.device)
