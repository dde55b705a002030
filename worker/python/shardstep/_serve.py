"""The host's side of a remote module."""

import atexit
import os
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from . import _core
from ._errors import UsageError
from ._model_adapter import ModelAdapter, optimizer_name
from ._options import make_options
from ._remote_values import Gradients, Node, bridge, build, flatten, make_anchor

_Buffers = list[dict[str, Tensor | None]]


_exiting = threading.Event()
_serving: set[threading.Thread] = set()


@atexit.register
def _stop_daemon_hosts() -> None:
    """One that came back from the core after the interpreter had gone would abort the process."""
    _exiting.set()
    for thread in _serving - {threading.current_thread()}:
        thread.join(5)


class _Graph(NamedTuple):
    outputs: list[Tensor]
    input_gradients: list[Tensor | None]
    """A backward pass fills it in."""


def _has_stepped(optimizer: optim.Optimizer) -> bool:
    return any(state and float(state.get("step", 1)) > 0 for state in optimizer.state.values())


class ServedModuleAdapter:
    """A module or a function, as the core sees it: worker/core/remote/served_module_adapter.h."""

    def __init__(
        self,
        function: Callable[..., Any],
        optimizer: optim.Optimizer | None,
        scheduler: optim.lr_scheduler.LRScheduler | None,
    ) -> None:
        self._function = function
        owner = getattr(function, "__self__", function)  # For a method of a module.
        self._module = owner if isinstance(owner, nn.Module) else nn.Module()
        self._scheduler = scheduler
        self.model = None
        if optimizer is not None:
            self.optimizer_name = optimizer_name(optimizer)
            self.model = ModelAdapter(self._module, optimizer, with_buffers=True, may_resize=False)
        self._parameters = list(self._module.parameters())
        self._buffer_tables = [module._buffers for module in self._module.modules()]
        self._own_modes = [(module, module.training) for module in self._module.modules()]
        self._training = True
        tensors = [*self._parameters, *self._module.buffers()]
        self._device = tensors[0].device if tensors else None
        self._anchor = make_anchor()
        self._wanted: list[Tensor | None] = []
        """The input gradients of the backward pass that is under way."""
        self._aside: dict[int, tuple[list[Tensor | None], _Buffers]] = {}

    @staticmethod
    def describe(error: Exception) -> str:
        summary = "".join(traceback.format_exception_only(error)).strip()
        frames = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        text = f"{summary}\nIn its host:\n{frames}" if frames else summary
        return text.encode(errors="backslashreplace").decode()

    @staticmethod
    def check_interrupt() -> None:
        if _exiting.is_set():
            raise SystemExit

    def advance_schedule(self) -> None:
        if self._scheduler is not None:
            vars(self._scheduler.optimizer)["_opt_called"] = True  # Or it warns.
            self._scheduler.step()

    def _copy_buffers(self) -> _Buffers:
        copies = {id(buffer): buffer.clone() for buffer in self._module.buffers()}
        return [{k: copies.get(id(v)) for k, v in table.items()} for table in self._buffer_tables]

    def switch_caller(self, leaving: int | None, coming: int) -> None:
        if leaving is not None:
            buffers = [dict(table) for table in self._buffer_tables]
            self._aside[leaving] = [parameter.grad for parameter in self._parameters], buffers
        if coming not in self._aside:
            buffers = [] if leaving is None else self._copy_buffers()
            self._aside[coming] = [None] * len(self._parameters), buffers
        gradients, buffers = self._aside.pop(coming)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        for table, own in zip(self._buffer_tables, buffers, strict=False):
            table.update(own)

    def forget_caller(self, caller: int) -> None:
        self._aside.pop(caller, None)

    def share_buffers(self) -> None:
        for caller, (gradients, _) in self._aside.items():
            self._aside[caller] = gradients, self._copy_buffers()

    def forward(
        self, nodes: list[Node], training: bool, with_graph: bool
    ) -> tuple[list[Node], _Graph]:
        if training != self._training:
            self._training = training
            for module, own_mode in self._own_modes:  # Parents come first.
                if module.training != (training and own_mode):
                    module.train(training and own_mode)
        gradients: list[Tensor | None] = []

        def keep(arrived: Gradients) -> Gradients:
            if self._wanted is not gradients:
                raise UsageError(_core.graph_spans_calls())
            gradients[:] = arrived
            return (None,)

        def attach(inputs: list[Tensor]) -> Sequence[Tensor]:
            gradients[:] = [None] * len(inputs)
            return bridge([self._anchor], inputs, keep)

        with torch.set_grad_enabled(with_graph):
            args, kwargs = build(nodes, self._device, attach)
            nodes, tensors = flatten(self._function(*args, **kwargs))
        return nodes, _Graph([tensor for tensor in tensors if tensor.requires_grad], gradients)

    def backward(
        self, graph: _Graph, nodes: list[Node], keep_graph: bool, accumulate: bool
    ) -> list[Node]:
        pairs = zip(graph.outputs, build(nodes), strict=True)
        used = [(output, each.to(output.device)) for output, each in pairs if each is not None]
        if used:
            outputs, gradients = zip(*used, strict=True)
            self._wanted = graph.input_gradients
            leaves = None if accumulate else [self._anchor]
            torch.autograd.backward(outputs, gradients, keep_graph, inputs=leaves)
        nodes, _ = flatten(graph.input_gradients)
        graph.input_gradients[:] = [None] * len(graph.input_gradients)
        return nodes

    def gradients(self) -> list[Node]:
        return flatten({name: p.grad for name, p in self._module.named_parameters()})[0]

    def zero_gradients(self, set_to_none: bool) -> None:
        self._module.zero_grad(set_to_none)


def serve(
    name: str,
    module: Callable[..., Any],
    optimizer: optim.Optimizer | None = None,
    *,
    scheduler: optim.lr_scheduler.LRScheduler | None = None,
    callers: int = 1,
    max_graphs: int = 10_000,
    servers: str | Sequence[str] | None = None,
    job: str | None = None,
    timeout: float | None = None,
    token_file: str | os.PathLike[str] | None = None,
    key_file: str | os.PathLike[str] | None = None,
    shared_memory: int | None = None,
) -> None:
    """Hosts a module or a function for ``RemoteModule(name)``, until its callers have left.

    Calls run one at a time, on this thread. To host several in one process, give each a thread.

    Args:
        name: The name that callers ask for, unique in the job.
        module: A ``torch.nn.Module``, a method of one, or any function.
        optimizer: A new one over the module's parameters, of the class that the callers use. The
            servers run it at the callers' ``step()``. Without one the module is not trained.
        scheduler: A scheduler of ``optimizer``. It is stepped once for each step of the job.
        callers: ``serve()`` does not return before this many processes have come.
        max_graphs: How many calls of one caller may be waiting for their backward pass.
        servers: The servers' addresses, as for a ``DistributedOptimizer``.
        job: The job's name, which the host and its callers must share.
        timeout: Seconds to wait for the other end to arrive, and for a silent one.
        token_file: A file with the cluster's token.
        key_file: A file with a client's key.
        shared_memory: The most bytes to share with servers on this machine; 0 is TCP only.
    """
    if not (isinstance(name, str) and callable(module)):
        raise UsageError("serve() takes a name, and then a module or a function.")
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise UsageError("the scheduler is not of the optimizer that serve() was given.")
    # A new thread ignores set_num_threads() until it is asked, which changes its first bits.
    torch.get_num_threads()
    hosted = ServedModuleAdapter(module, optimizer, scheduler)
    if optimizer is not None and _has_stepped(optimizer):
        raise UsageError(_core.optimizer_has_state(name))
    if hosted.model is not None:
        hosted.model.groups()  # Refuses a parameter that is not the module's.
    options = make_options(locals(), but="name")
    _serving.add(threading.current_thread())
    try:
        _core.serve(name, hosted, options, callers, max_graphs)
    finally:
        _serving.discard(threading.current_thread())
