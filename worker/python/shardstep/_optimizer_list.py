"""Several optimizers that step as one."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import optim

from ._errors import UsageError


class OptimizerList(optim.Optimizer):
    """One job, and so one checkpoint, for optimizers that share a model, as Muon and AdamW do."""

    def __init__(self, members: Sequence[optim.Optimizer]) -> None:
        if not members or not all(isinstance(each, optim.Optimizer) for each in members):
            raise UsageError("optimizer must be a torch.optim.Optimizer, or a list of them.")
        self.members = list(members)
        self.defaults = dict(ChainMap(*(each.defaults for each in members)))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.members for group in each.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return {key: value for each in self.members for key, value in each.state.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        first, *others = self.members
        loss = first.step() if closure is None else first.step(closure)
        for each in others:
            each.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.members:
            each.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [each.state_dict() for each in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict.get("optimizers", ())) != len(self.members):
            raise UsageError(f"the state is not that of a list of {len(self.members)} optimizers.")
        for each, state in zip(self.members, state_dict["optimizers"], strict=True):
            each.load_state_dict(state)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise UsageError("there are several optimizers. Add the group to one of them.")


def members_of(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    return optimizer.members if isinstance(optimizer, OptimizerList) else [optimizer]
