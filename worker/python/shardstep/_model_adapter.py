"""A model and its optimizer, as the core sees them."""

import contextlib
import copy
import functools
import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.utils.hooks import RemovableHandle, unserializable_hook

from . import _core
from ._buffers import Buffers, plain_name
from ._errors import UsageError
from ._loop.generators import seed_generators
from ._module_hooks import reach_parts
from ._optimizer_list import OptimizerList
from ._overlap import Overlap
from ._remote import RemoteModule
from ._tables import Table

_OPTIMIZERS = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.SparseAdam)
# These choose between implementations of the same arithmetic.
_IGNORED_OPTIONS = frozenset({"foreach", "fused", "capturable"})


class Entry(NamedTuple):
    """One tensor of the manifest. It has several names if it is tied."""

    names: list[str]
    tensor: Tensor
    is_buffer: bool
    transient: bool
    """Whether the model leaves it out of its state_dict()."""
    is_sparse: bool
    """Whether the servers keep it row by row."""


class Group(NamedTuple):
    members: list[int]
    settings: dict[str, float]


def unknown_class(optimizer: optim.Optimizer) -> str:
    """Empty if the servers have this optimizer. A subclass may step differently, so they do not."""
    cls = type(optimizer)
    if isinstance(optimizer, OptimizerList):
        return "a list of optimizers"
    return "" if cls in _OPTIMIZERS else f"{cls.__module__}.{cls.__qualname__}"


def optimizer_name(optimizer: optim.Optimizer) -> str:
    """The servers' name for the optimizer."""
    if unknown := unknown_class(optimizer):
        raise UsageError(
            f"the servers cannot run {unknown}. Use torch.optim.SGD, Adam, AdamW, Adagrad, RMSprop "
            "or SparseAdam, and not a subclass."
        )
    return type(optimizer).__name__


def _check_modules(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"the model must be a torch.nn.Module, and it is a {type(model).__name__}."
        )
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise UsageError(
                "the model is wrapped in DistributedDataParallel, which would average its "
                "gradients too. Pass the plain model."
            )


def _check_tensor(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise UsageError(f'"{name}" is lazy and has no shape yet. Run one forward pass first.')
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UsageError(
            f'"{name}" is a {type(tensor).__name__}, whose memory Shardstep cannot read. Pass a '
            "model that is not sharded or quantized."
        )


def _sparse_weights(model: nn.Module) -> set[int]:
    """The id() of each weight that will get sparse gradients."""
    weights = set()
    for name, module in model.named_modules():
        if not (isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse):
            continue
        if module.max_norm is not None:
            raise UsageError(_core.unsupported_embedding_option(name, "max_norm"))
        if module.weight.requires_grad:
            weights.add(id(module.weight))
    return weights


def _report_sparse_gradient(core: _core.WorkerCore, index: int, parameter: Tensor) -> None:
    if parameter.grad is not None:
        core.on_sparse_gradient(index, parameter.grad._version)


def _unshare(tensor: Tensor) -> None:
    """Gives this process its own copy of what torch.multiprocessing put in shared memory.

    Otherwise every rank would update the same buffers and add to the same gradients.
    """
    for each in (tensor, tensor.grad if tensor.is_leaf else None):
        if each is not None and each.is_cpu and not each.is_sparse and each.is_shared():
            each.data = each.data.clone()


def _children_of(model: nn.Module) -> list[tuple[Any, str, object]]:
    """Each parameter and submodule, with the dict and the key that hold it. TorchScript's are not
    in a dict, and are left out."""
    tables: list[Any] = [t for each in model.modules() for t in (each._parameters, each._modules)]
    return [
        (table, key, child)
        for table in tables
        if type(table) in (dict, OrderedDict)
        for key, child in table.items()
    ]


class ModelAdapter:
    """Numbers a model's tensors, and answers the core's questions about them.

    Parameters come first, then buffers, then tables, each in module order.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        with_buffers: bool,
        may_resize: bool = True,
    ) -> None:
        _check_modules(model)
        # The garbage collector cannot see through the core, and a model may hold its optimizer. So
        # of the model itself this keeps only what a temporary ModuleList would take with it.
        self._module = weakref.ref(model)
        self._skeleton = nn.Module()
        for part in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(self._skeleton)[part] = getattr(model, part)
        self._optimizer = optimizer
        self._may_resize = may_resize
        ignored = set(map(plain_name, getattr(model, "_ddp_params_and_buffers_to_ignore", ())))
        named = [(plain_name(n), p) for n, p in model.named_parameters(remove_duplicate=False)]
        self._ignored = {id(p): (name, p) for name, p in named if name in ignored}
        self._sparse = _sparse_weights(model) & set(map(id, self.optimized()))
        self.tables = [module for module in model.modules() if isinstance(module, Table)]
        for table in self.tables:
            if table._binding.core is not None:
                raise UsageError(_core.table_in_use(table.name))
        self.remote_parts = [
            (plain_name(f"{name}.").removeprefix("."), module._caller)
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, RemoteModule)
        ]
        reach_parts(model)
        self.entries: list[Entry] = []
        self._indices: dict[int, int] = {}
        for name, parameter in named:
            if id(parameter) not in self._ignored:
                self._add(name, parameter, is_buffer=False)
        self.parameters = [entry.tensor for entry in self.entries]
        self._children = _children_of(model)

        for name, buffer in model.named_buffers() if with_buffers else ():
            if plain_name(name) not in ignored:
                _check_tensor(plain_name(name), buffer)
        device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.buffers = Buffers(model if with_buffers else None, ignored, device)
        self._buffer_names = [
            name
            for name, buffer in self.buffers.now().items()
            if self._add(name, buffer, is_buffer=True, transient=self.buffers.is_transient(name))
        ]
        self._worker_core: _core.WorkerCore | None = None
        self._hooks: dict[int, list[RemovableHandle]] = {}
        self.overlap = Overlap()

    def _add(self, name: str, tensor: Tensor, is_buffer: bool, transient: bool = False) -> bool:
        """Returns False for a further name of a tensor that is already there."""
        if id(tensor) in self._indices:
            self.entries[self._indices[id(tensor)]].names.append(name)
            return False
        _check_tensor(name, tensor)
        _unshare(tensor)
        self._indices[id(tensor)] = len(self.entries)
        self.entries.append(Entry([name], tensor, is_buffer, transient, id(tensor) in self._sparse))
        return True

    def index_of(self, parameter: Tensor) -> int:
        index = self._indices.get(id(parameter), len(self.entries))
        if index >= len(self.parameters):
            raise UsageError(
                f"the optimizer has a parameter of shape {list(parameter.shape)} that the model "
                "did not have when the optimizer was made. Pass a module that holds every "
                "parameter, such as a torch.nn.ModuleList."
            )
        return index

    def optimized(self) -> list[Tensor]:
        """The optimizer's parameters, in its own order, but for those that the job ignores."""
        return [p for group in self._optimizer.param_groups for p in self._members(group)]

    def _members(self, group: dict[str, Any]) -> list[Tensor]:
        members: list[Tensor] = group["params"]
        if not self._ignored:
            return members
        for parameter in members:
            if id(parameter) in self._ignored and parameter.requires_grad:
                raise UsageError(
                    f'"{self._ignored[id(parameter)][0]}" is in _ddp_params_and_buffers_to_ignore, '
                    "so each rank trains its own, and the servers cannot. Give it to a plain "
                    "optimizer, beside this one."
                )
        return [parameter for parameter in members if id(parameter) not in self._ignored]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside it the model is in eval mode, and no gradients are recorded."""
        if (model := self._module()) is None:
            model = self._skeleton
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            model.train(modes[0][1])
            for module, was_training in modes:
                module.training = was_training

    def state_dict_with(self, replacements: dict[int, Tensor]) -> dict[str, Tensor]:
        """A copy of the model's state_dict(), with other values for the tensors so numbered."""
        if (model := self._module()) is None:
            model = self._skeleton
        given = {name: new for i, new in replacements.items() for name in self.entries[i].names}
        state = {}
        for full_name, value in model.state_dict().items():
            name = plain_name(full_name)
            if name in given and given[name].shape == value.shape:
                state[name] = given[name].to(value)
            else:
                state[name] = copy.deepcopy(value)
        return state

    def is_inside_ddp(self) -> bool:
        """Slow. Nothing leads from a module to its wrapper, so it looks at every object."""
        return any(
            issubclass(type(each), nn.parallel.DistributedDataParallel)
            and any(id(parameter) in self._indices for parameter in each.parameters())
            for each in gc.get_objects()
        )

    def hook(self, core: _core.WorkerCore) -> None:
        """Reports the gradients of the optimizer's parameters, also of later ones."""
        self._worker_core = core
        for index, table in enumerate(self.tables, len(self.entries)):
            table._binding.core, table._binding.index = core, index
        self.groups()

    def _hook_parameter(self, core: _core.WorkerCore, index: int) -> None:
        parameter = self.parameters[index]
        if self.entries[index].is_sparse:
            report = functools.partial(_report_sparse_gradient, core, index)
            self._hooks[index] = [parameter.register_post_accumulate_grad_hook(report)]
            return
        before = functools.partial(core.before_gradient, index, parameter)
        after = functools.partial(core.on_gradient, index)
        self._hooks[index] = [
            parameter.register_hook(unserializable_hook(before)),
            parameter.register_post_accumulate_grad_hook(after),
        ]

    def on_group_added(self) -> None:
        """The optimizer has one more parameter group, which the core has yet to hear of."""

    def unhook(self) -> None:
        self.overlap.stop_guarding()
        self._worker_core = None
        for table in self.tables:
            table._binding.core = None
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()

    # The core calls the rest: see worker/core/model/model_adapter.h.

    def values(self) -> list[Tensor] | None:
        """None if a buffer has changed that may not."""
        if not self._may_resize and self.buffers.resized():
            return None
        return self.parameters + self.buffers.for_manifest(self._buffer_names)

    def gradients(self) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * (len(self.entries) + len(self.tables))
        for parameter in self.optimized():
            if id(parameter) not in self._sparse:
                gradients[self.index_of(parameter)] = parameter.grad
        return gradients

    def groups(self) -> list[Group]:
        groups = [
            Group([self.index_of(p) for p in self._members(group)], self._settings(group))
            for group in self._optimizer.param_groups
        ]
        if self._worker_core is not None:
            for index in {i for group in groups for i in group.members} - self._hooks.keys():
                if self.parameters[index].requires_grad:
                    self._hook_parameter(self._worker_core, index)
        numbered = enumerate(self.tables, len(self.entries))
        return groups + [Group([index], table._settings()) for index, table in numbered]

    def replaced_parameter(self) -> str | None:
        if all(table.get(key) is child for table, key, child in self._children):
            return None
        if (model := self._module()) is None:
            model = self._skeleton
        present = set(map(id, model.parameters()))
        # A layer that was only removed is merely unused, and one that was wrapped is still there.
        if not present <= self._indices.keys() | self._ignored.keys():
            for parameter in self.optimized():
                if id(parameter) not in present:
                    return self.entries[self.index_of(parameter)].names[0]
        if present >= set(map(id, self.optimized())):
            self._children = _children_of(model)
        self.buffers.follow_replacements(model)
        return None

    def is_scheduled(self) -> bool:
        return any("initial_lr" in group for group in self._optimizer.param_groups)

    def set_group(self, index: int, settings: dict[str, float]) -> None:
        if (table := index - len(self._optimizer.param_groups)) >= 0:
            self.tables[table]._apply_settings(settings)
            return
        group = self._optimizer.param_groups[index]
        current = self._settings(group)
        for name in current.keys() & settings.keys():
            if settings[name] == current[name]:
                continue
            if name in ("beta1", "beta2"):
                group["betas"] = (settings["beta1"], settings["beta2"])
            elif isinstance(group.get(name), Tensor):
                group[name].fill_(settings[name])
            else:
                is_flag = isinstance(group.get(name), bool)
                group[name] = bool(settings[name]) if is_flag else settings[name]

    def strays(self) -> list[int]:
        optimized = set(map(id, self.optimized()))
        numbered = enumerate(self.parameters)
        return [i for i, p in numbered if id(p) not in optimized and p.grad is not None]

    def _settings(self, group: dict[str, Any]) -> dict[str, float]:
        # Only the optimizer's own options: a group also carries its scheduler's and its user's.
        defaults = self._optimizer.defaults
        options = {name: group.get(name) for name in defaults.keys() - _IGNORED_OPTIONS}
        if betas := options.pop("betas", None):
            options["beta1"], options["beta2"] = betas
        if isinstance(self._optimizer, optim.AdamW):
            options.setdefault("decoupled_weight_decay", True)
        if isinstance(self._optimizer, optim.Adagrad):  # It ignores a group's own.
            options["initial_accumulator_value"] = defaults["initial_accumulator_value"]
        return {name: float(value) for name, value in options.items() if value is not None}

    @staticmethod
    def current_stream(device: int) -> int:
        # As torch.cuda.current_stream(device).cuda_stream, which is too slow to call per tensor.
        return torch._C._cuda_getCurrentRawStream(device)

    def create_gradient(self, index: int) -> Tensor:
        gradient = self.parameters[index].grad = torch.empty_like(self.parameters[index])
        return gradient

    def scale_gradients(self, factor: float) -> None:
        if gradients := [p.grad for p in self.optimized() if p.grad is not None]:
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor)

    def mark_written(self, indices: list[int]) -> None:
        torch.autograd.graph.increment_version([self.parameters[index] for index in indices])

    @staticmethod
    def rows_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
        ids, values = gradient._indices()[0].cpu(), gradient._values().to("cpu", torch.float32)
        return ids.contiguous(), values.contiguous()

    def write_rows(self, index: int, count: int, memory: memoryview) -> None:
        """`memory` has the ids and then the rows, and is only good during the call."""
        weight = self.parameters[index].data
        ids = torch.frombuffer(memory, dtype=torch.int64, count=count)
        rows = torch.frombuffer(memory, dtype=torch.float32, offset=ids.nbytes).view(count, -1)
        weight.index_copy_(0, ids.to(weight.device), rows.to(weight))

    def begin_slot(self, seed: int) -> None:
        for parameter in self.optimized():
            parameter.grad = None
        seed_generators(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
