"""The caller's side of a remote module."""

import functools
import multiprocessing.util
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from . import _core
from ._errors import Error, UsageError
from ._options import make_options
from ._remote_values import Gradients, bridge, build, flatten, make_anchor


@functools.cache
def _close_at_exit(_pid: int) -> None:
    # Unlike atexit, this also runs in a forked Process, and before a parent joins its children.
    multiprocessing.util.Finalize(None, _core.close_callers, exitpriority=0)


class _Call:
    """One call, for as long as its future or its graph is alive.

    It is two nodes of the graph. The later one sends the gradients, and the earlier one waits for
    the answer. Autograd runs later nodes first, so calls that were in flight together in the
    forward pass are so again in the backward pass.
    """

    def __init__(self, module: "RemoteModule", number: int, inputs: list[Tensor]) -> None:
        self.caller = module._caller
        self.number = number
        self._name = module.name
        self._parameters_node: Any = module._parameters_stand_in.grad_fn
        self._is_frozen = not module.requires_grad
        self._devices = [tensor.device for tensor in inputs]
        self._backward = 0

    def __del__(self) -> None:
        self.caller.release(self.number)
        self.caller.release(self._backward)

    def send_gradients(self, gradients: Gradients) -> Gradients:
        if torch.is_grad_enabled():
            raise UsageError(_core.no_second_derivative(self._name))
        keep_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        is_for_all_leaves = torch._C._will_engine_execute_node(self._parameters_node)
        accumulate = is_for_all_leaves and not self._is_frozen
        nodes, _ = flatten(list(gradients))
        self._backward = self.caller.backward(self.number, nodes, keep_graph, accumulate)
        return (None,)

    def receive_gradients(self, _: Gradients) -> Gradients:
        pairs = zip(build(self.caller.wait(self._backward)), self._devices, strict=True)
        return None, *(None if each is None else each.to(device) for each, device in pairs)


class RemoteFuture:
    """A call that is under way, which ``RemoteModule.forward_async()`` returns."""

    def __init__(self, call: _Call, token: Tensor | None, device: torch.device | None) -> None:
        self._call = call
        self._token = token
        self._device = device
        self._outcome: tuple[Any] | Error | None = None

    def done(self) -> bool:
        """Whether ``wait()`` would return or raise at once."""
        return self._call.caller.is_answered(self._call.number)

    def _attach(self, outputs: list[Tensor]) -> Sequence[Tensor]:
        assert self._token is not None
        with torch.enable_grad():
            return bridge([self._token], outputs, self._call.send_gradients)

    @_disable_dynamo
    def wait(self) -> Any:
        """Waits for the answer, and returns what the module returned.

        Raises:
            RemoteError: The module raised an exception.
            PeerLostError: The host died or fell silent.
        """
        if self._outcome is None:
            try:
                nodes = self._call.caller.wait(self._call.number)
                self._outcome = (build(nodes, self._device, self._attach),)
            except Error as error:
                self._outcome = error
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome[0]


class RemoteModule(nn.Module):
    """Calls the module or function that another process hosts with ``shardstep.serve()``.

    Autograd crosses the call. If it is part of the model of a ``DistributedOptimizer``, its host's
    parameters train with the rest. The constructor returns once the host has answered.

    Args:
        name: The name that the host gave to ``serve()``.
        servers: The servers' addresses, as for a ``DistributedOptimizer``.
        job: The job's name, which the host and its callers must share.
        timeout: Seconds to wait for the other end to arrive, and for a silent one.
        token_file: A file with the cluster's token.
        key_file: A file with a client's key.
        shared_memory: The most bytes to share with servers on this machine; 0 is TCP only.
    """

    def __init__(
        self,
        name: str,
        *,
        servers: str | Sequence[str] | None = None,
        job: str | None = None,
        timeout: float | None = None,
        token_file: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        shared_memory: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(name, str):
            raise UsageError(f"a remote module's name is text, and not a {type(name).__name__}.")
        options = make_options(locals(), but="name")
        self.name = name
        self.requires_grad = True
        self._caller = _core.find_caller(name, options)
        _close_at_exit(os.getpid())
        # Autograd reaches its node in a pass for all leaves, and not in one for chosen inputs.
        with torch.inference_mode(False), torch.enable_grad():
            self._parameters_stand_in = make_anchor().clone()

    def extra_repr(self) -> str:
        """The name, for printing the model."""
        return repr(self.name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the remote module, and returns its result.

        Dense tensors, None, numbers, text and bytes can travel, in tuples, lists and dicts.

        Raises:
            RemoteError: The module raised an exception.
        """
        return self.forward_async(*args, **kwargs).wait()

    @_disable_dynamo
    def forward_async(self, *args: Any, **kwargs: Any) -> RemoteFuture:
        """Starts a call: copies the arguments, and returns a [`RemoteFuture`][] at once.

        The host takes each caller's calls in order.
        """
        nodes, tensors = flatten((args, kwargs))
        inputs = [tensor for tensor in tensors if tensor.requires_grad]
        with_graph = torch.is_grad_enabled() and (self.requires_grad or bool(inputs))
        call = _Call(self, self._caller.forward(nodes, self.training, with_graph), inputs)
        token = None
        if with_graph:
            stand_in = self._parameters_stand_in
            (token,) = bridge([stand_in, *inputs], [stand_in.detach()], call.receive_gradients)
        return RemoteFuture(call, token, tensors[0].device if tensors else None)

    def gradients(self) -> dict[str, Tensor | None]:
        """Returns a copy of each remote parameter's ``.grad`` from this caller, by name."""
        gradients: dict[str, Tensor | None] = build(self._caller.wait(self._caller.gradients()))
        return gradients

    def requires_grad_(self, requires_grad: bool = True) -> "RemoteModule":
        """Sets whether later calls give the remote parameters gradients."""
        self.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients that the host keeps for this caller."""
        self._caller.zero_gradients(set_to_none)

    def close(self) -> None:
        """Leaves the host, as the end of the process does.

        A process that also hosts in a thread must call it, since Python waits for that thread.
        """
        self._caller.close()

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a RemoteModule belongs to one process and cannot be pickled or copied. Make one "
            "wherever it is called."
        )
