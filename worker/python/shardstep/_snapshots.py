"""The state of any optimizer as named tensors, for the servers to keep.

Each tensor of a state_dict() goes under a name such as "optimizer.fc.weight.exp_avg". All else is
plain data, in one more tensor of bytes. So nothing that comes back from a server is unpickled.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from . import _state_codec
from ._errors import DataError, MismatchError, UsageError

_STRUCTURE = "optimizer.structure"
_PLACEHOLDER = "shardstep.tensor"
_DTYPES = frozenset(
    {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
)
# A group's entries that are the script's or its scheduler's to make.
_NOT_STATE = frozenset({"params", "param_names", "initial_lr"})


class StateTensor(NamedTuple):
    name: str
    tensor: Tensor
    transient: bool = False
    """Whether an export leaves it out."""


def scheduled_settings(group: dict[str, Any]) -> dict[str, float]:
    """What schedulers set. The job compares and restores these, as for its own optimizers."""
    settings = {name: group.get(name) for name in ("lr", "weight_decay", "momentum")}
    if isinstance(betas := group.get("betas"), tuple | list) and len(betas) == 2:
        settings["beta1"], settings["beta2"] = betas
    return {
        name: float(value)
        for name, value in settings.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def _other_settings(group: dict[str, Any]) -> dict[str, Any]:
    scheduled = set(scheduled_settings(group))
    if {"beta1", "beta2"} <= scheduled:
        scheduled = scheduled - {"beta1", "beta2"} | {"betas"}
    return {key: value for key, value in group.items() if key not in _NOT_STATE | scheduled}


def _fingerprint(value: Any) -> object:
    try:
        return _state_codec.encode(value, "")
    except UsageError:
        return id(value)


def _class_name(optimizer: optim.Optimizer) -> str:
    return type(optimizer).__name__


def _map_leaves(value: Any, path: str, convert: Callable[[Any, str], Any]) -> Any:
    if isinstance(value, dict) and _PLACEHOLDER not in value:
        return {key: _map_leaves(item, f"{path}.{key}", convert) for key, item in value.items()}
    if type(value) in (list, tuple, deque):
        items = [_map_leaves(item, f"{path}.{i}", convert) for i, item in enumerate(value)]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    return convert(value, path)


class Snapshots:
    """The core calls save(), allocate() and load(): see worker/core/model/model_adapter.h."""

    def __init__(
        self, optimizers: Sequence[optim.Optimizer], names: dict[Tensor, str], device: torch.device
    ) -> None:
        self._optimizers = optimizers
        self._names = names
        self._device = device
        # A setting is state only once it has changed, so a script may be resumed with another.
        self._first_settings = [
            [
                {key: _fingerprint(value) for key, value in _other_settings(group).items()}
                for group in each.param_groups
            ]
            for each in optimizers
        ]
        self._unclaimed: list[dict[str, Any]] = [{"state": {}, "groups": {}} for _ in optimizers]
        """What was restored for parameter groups that the script has yet to add."""

    def _names_by_key(self, optimizer: optim.Optimizer, packed: dict[str, Any]) -> dict[Any, str]:
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        pairs = zip(keys, parameters, strict=True)
        return {key: self._names[p] for key, p in pairs if p in self._names}

    def _describe(self, number: int) -> dict[str, Any]:
        optimizer, unclaimed = self._optimizers[number], self._unclaimed[number]
        packed = optimizer.state_dict()
        names = self._names_by_key(optimizer, packed)
        by_key = packed["state"]
        state = {name: by_key[key] for key, name in names.items() if key in by_key}
        groups = dict(unclaimed["groups"])
        for index, group in enumerate(packed["param_groups"]):
            known = self._first_settings[number]
            first = known[index] if index < len(known) else {}
            groups[index] = {
                key: value
                for key, value in _other_settings(group).items()
                if first.get(key) != _fingerprint(value)
            }
        return {
            "class": _class_name(optimizer),
            "state": state | unclaimed["state"],
            "shared": {key: value for key, value in by_key.items() if key not in names},
            "groups": groups,
            "other": {key: packed[key] for key in packed if key not in ("state", "param_groups")},
        }

    def save(self) -> list[StateTensor]:
        tensors: dict[str, Tensor] = {}

        def set_aside(value: Any, name: str) -> Any:
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                return value
            while name in tensors or name == _STRUCTURE:
                name += "'"
            is_on_device = value.device == self._device
            plain = (value if is_on_device else value.cpu()).detach().resolve_conj().contiguous()
            tensors[name] = plain if plain.dtype in _DTYPES else plain.view(-1).view(torch.uint8)
            dtype = str(value.dtype).removeprefix("torch.")
            return {_PLACEHOLDER: [name, dtype, list(value.shape), is_on_device]}

        structure = [
            {
                part: _map_leaves(
                    value, "optimizer" if part == "state" else f"optimizer.{part}", set_aside
                )
                for part, value in self._describe(number).items()
            }
            for number in range(len(self._optimizers))
        ]
        try:
            text = bytearray(_state_codec.encode(structure, "the optimizer"))
        except UsageError as error:
            raise UsageError(
                f'{error} To train with this optimizer, use DDP with the backend "shardstep".'
            ) from None
        bytes_entry = StateTensor(_STRUCTURE, torch.frombuffer(text, dtype=torch.uint8), True)
        return [*(StateTensor(name, tensor) for name, tensor in tensors.items()), bytes_entry]

    @staticmethod
    def allocate(shape: list[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device="cpu")

    def load(self, tensors: dict[str, Tensor]) -> None:
        def take_up(value: Any, _: str) -> Any:
            if not isinstance(value, dict):
                return value
            name, dtype, shape, is_on_device = value[_PLACEHOLDER]
            tensor = tensors.pop(name).view(vars(torch)[dtype]).view(shape)
            return tensor.to(self._device) if is_on_device else tensor

        if _STRUCTURE not in tensors:
            raise MismatchError("the checkpoint has the state of a C++ optimizer.")
        structure = _state_codec.decode(bytes(tensors[_STRUCTURE].tolist()), "the optimizer")
        try:
            structure = _map_leaves(structure, "", take_up)
            was = [saved["class"] for saved in structure]
        except (LookupError, TypeError, ValueError) as error:
            raise DataError(f"the checkpoint's optimizer state is malformed: {error!r}") from None
        if was != (now := list(map(_class_name, self._optimizers))):
            raise MismatchError(
                f"the optimizer is {' and '.join(was)} in the checkpoint and {' and '.join(now)} "
                "in this run. Run it as it was, or choose another job name."
            )
        self._unclaimed = structure
        for number in range(len(self._optimizers)):
            self._give(number, replaces=True)

    def on_group_added(self) -> None:
        for number, unclaimed in enumerate(self._unclaimed):
            if unclaimed["state"] or unclaimed["groups"]:
                self._give(number, replaces=False)

    def _give(self, number: int, replaces: bool) -> None:
        """Loads as much of what is unclaimed as the optimizer now has parameters for."""
        optimizer, saved = self._optimizers[number], self._unclaimed[number]
        packed = optimizer.state_dict()
        names = self._names_by_key(optimizer, packed)
        given = {
            name: saved["state"].pop(name) for name in names.values() if name in saved["state"]
        }
        state = saved.pop("shared", {}) if replaces else packed["state"]
        state |= {key: given[name] for key, name in names.items() if name in given}
        groups = [
            group | saved["groups"].pop(index, {})
            for index, group in enumerate(packed["param_groups"])
        ]
        optimizer.load_state_dict(
            packed | saved.pop("other", {}) | {"state": state, "param_groups": groups}
        )
        for parameter, name in self._names.items():
            if isinstance(given.get(name), dict) and parameter in optimizer.state:
                _undo_conversions(optimizer.state[parameter], given[name], parameter)


def _undo_conversions(loaded: dict[str, Any], saved: dict[str, Any], parameter: Tensor) -> None:
    """torch gives loaded state the parameter's dtype and device, which would change the bits."""
    for key, value in saved.items():
        if key not in loaded or type(loaded[key]) is not type(value):
            continue
        if isinstance(value, Tensor) and value.shape == parameter.shape and value.dim() > 1:
            loaded[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            loaded[key].copy_(value)
        else:
            loaded[key] = value
