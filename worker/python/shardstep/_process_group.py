"""The torch.distributed backend "shardstep"."""

# torch's stubs describe the overloads of its C++ class, not the calls that it makes to a subclass.
# mypy: disable-error-code="override, assignment"

import functools
import inspect
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ._collective_call import CollectiveCall, operation_name, refusal, unsupported
from ._connection import Connection
from ._errors import Error, as_runtime_error
from ._work import Work, number_for

NAME = "shardstep"
_LONGEST_RANK_LIST = 8


def _reduce_op(options: Any) -> str:
    """From a call's options, which may be left out or be just the operation."""
    return "SUM" if options is None else operation_name(getattr(options, "reduceOp", options))


class ProcessGroup(dist.ProcessGroup):
    """Every collective goes through the servers, so the ranks need not reach one another."""

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._timeout = options.timeout.total_seconds()
        self._group_name = options.group_id
        self._group_desc = ""
        world = dist.group.WORLD
        self._owns_connection = not isinstance(world, ProcessGroup)
        self._members: Sequence[int] = range(self.size())
        self._where = ""
        self._number = 0
        if isinstance(world, ProcessGroup):
            self._connection: Connection = world._connection
            self._members = list(options.global_ranks_in_group)
            shown = ", ".join(map(str, self._members[:_LONGEST_RANK_LIST]))
            more = ", ..." if self._members[_LONGEST_RANK_LIST:] else ""
            self._where = f" in the group of ranks [{shown}{more}]"
            self._number = number_for(options.group_id, self._members)
        else:
            self._connection = Connection(
                options.store, options.group_id, self.rank(), self.size(), self._timeout
            )

    def _call(self, what: str) -> CollectiveCall:
        return CollectiveCall(what, self.rank(), self._members, self._where)

    def _start(
        self, call: CollectiveCall, outputs: Any, options: Any = None, lane: Any = None
    ) -> Work:
        """Calls with a `lane` are matched only among themselves."""

        def finish() -> Any:
            call.finish()
            return outputs

        own_timeout = getattr(options, "timeout", timedelta(0)).total_seconds()
        future = self._connection.start(
            self._number if lane is None else number_for(self._number, lane),
            call.transfers,
            call.numbers,
            finish,
            call.device,
            own_timeout if own_timeout > 0 else self._timeout,
        )
        return Work(call.what, future)

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if len(tensors) != 1:
            raise unsupported("all_reduce() of several tensors for each rank")
        if tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        call = self._call("all_reduce()")
        for tensor in tensors:
            residual = (
                self._connection.residual_for(tensor) if tensor.layout == torch.strided else None
            )
            call.reduce(tensor, tensor, _reduce_op(opts), residual)
        return self._start(call, list(tensors), opts)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        if (operation := _reduce_op(opts)) != "SUM":
            raise unsupported(f"ReduceOp.{operation} of a sparse tensor")
        own = tensor.detach().coalesce()
        call = self._call(f"all_reduce() of a sparse tensor of shape {list(tensor.shape)}")
        counts = own.indices().new_empty(self.size())
        call.gather(counts.new_tensor([len(own.values())]), counts)

        def add_up(counted: Any) -> list[Tensor]:
            counted.wait()
            rest = self._call(call.what)
            indices, values = [], []
            for rank, count in enumerate(counts.tolist()):
                is_own = rank == self.rank()
                shape = (count, *own.shape[own.sparse_dim() :])
                indices.append(
                    own.indices() if is_own else counts.new_empty(own.sparse_dim(), count)
                )
                values.append(own.values() if is_own else own.values().new_empty(shape))
                rest.broadcast(indices[-1], rank)
                rest.broadcast(values[-1], rank)
            self._start(rest, None, opts).wait()
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = torch.sparse_coo_tensor(
                    torch.cat(indices, 1), torch.cat(values), own.shape, check_invariants=True
                )
                return [tensor.copy_(total.coalesce())]

        return Work(call.what, self._start(call, [counts], opts).get_future().then(add_up))

    def reduce(self, tensors: Sequence[Tensor], opts: Any) -> Work:
        call = self._call(f"reduce() to rank {self._members[opts.rootRank]}")
        for tensor in tensors:
            call.reduce(tensor, tensor if opts.rootRank == self.rank() else None, _reduce_op(opts))
        return self._start(call, list(tensors), opts)

    def reduce_scatter(self, outputs: Sequence[Tensor], inputs: Any, opts: Any = None) -> Work:
        call = self._call("reduce_scatter()")
        for output, given in zip(outputs, inputs, strict=True):
            parts = call.split(given, written=False) if isinstance(given, Tensor) else given
            for rank, part in enumerate(call.one_for_each(parts)):
                call.reduce(part, output if rank == self.rank() else None, _reduce_op(opts))
        return self._start(call, list(outputs), opts)

    def reduce_scatter_single(self, output: Tensor, given: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([output], [given], opts)

    # Copies

    def broadcast(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        call = self._call("broadcast()")
        for tensor in tensors:
            call.broadcast(tensor, 0 if opts is None else opts.rootRank)
        return self._start(call, list(tensors), opts)

    def allgather(self, outputs: Any, inputs: Sequence[Tensor], opts: Any = None) -> Work:
        call = self._call("all_gather()")
        results: list[Tensor] = []
        for output, tensor in zip(outputs, inputs, strict=True):
            results += [output] if isinstance(output, Tensor) else output
            if isinstance(output, Tensor) or len({part.numel() for part in output}) == 1:
                call.gather(tensor, output)
                continue
            call.move(self.rank(), self.rank(), tensor, call.one_for_each(output)[self.rank()])
            for rank, part in enumerate(output):
                call.broadcast(tensor if rank == self.rank() else part, rank)
        return self._start(call, results, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.allgather([output], [tensor], opts)

    def allgather_coalesced(self, by_rank: Any, inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self.allgather(list(zip(*by_rank, strict=True)), inputs, opts)

    def gather(self, outputs: Any, inputs: Sequence[Tensor], opts: Any) -> Work:
        call = self._call(f"gather() to rank {self._members[opts.rootRank]}")
        results = outputs[0] if opts.rootRank == self.rank() else None
        call.gather(inputs[0], results)
        return self._start(call, results or [], opts)

    def scatter(self, outputs: Sequence[Tensor], inputs: Any, opts: Any) -> Work:
        call = self._call(f"scatter() from rank {self._members[opts.rootRank]}")
        call.meet()
        parts = call.one_for_each(inputs[0]) if opts.rootRank == self.rank() else None
        for rank in range(self.size()):
            call.move(opts.rootRank, rank, parts[rank] if parts else None, outputs[0])
        return self._start(call, list(outputs), opts)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Any, opts: Any = None) -> Work:
        call = self._call("all_to_all()")
        call.meet()
        call.exchange(inputs, outputs)
        return self._start(call, list(outputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        given: Tensor,
        output_rows: Sequence[int],
        given_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call = self._call("all_to_all_single()")
        call.meet()
        call.exchange(call.split(given, given_rows, written=False), call.split(output, output_rows))
        return self._start(call, [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        call = self._call("barrier()")
        call.meet()
        return self._start(call, [], opts)

    def send(self, tensors: Sequence[Tensor], target: int, tag: int) -> Work:
        return self._pass(tensors, self.rank(), target, tag)

    def recv(self, tensors: Sequence[Tensor], source: int, tag: int) -> Work:
        work = self._pass(tensors, source, self.rank(), tag)
        work.source = source
        return work

    def _pass(self, tensors: Sequence[Tensor], source: int, target: int, tag: int) -> Work:
        if source == target or not 0 <= min(source, target) <= max(source, target) < self.size():
            raise refusal(
                f"rank {source} cannot send to rank {target} in a group of {self.size()}."
            )
        call = self._call(f"send() or recv() with tag {tag}")
        for tensor in tensors:
            call.move(source, target, tensor, tensor)
        return self._start(call, list(tensors), lane=(source, target, tag))

    # The same calls under their other names, which differ between versions of torch.
    _allgather_base = all_gather_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced = allgather
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter
    alltoall_base = all_to_all_single

    def recv_anysource(self, *_: object) -> NoReturn:
        raise unsupported("recv() without src")

    def _start_coalescing(self, *_: object) -> NoReturn:
        raise unsupported("a coalescing manager with a device")

    # The life of the group

    def shutdown(self) -> None:
        if self._owns_connection:
            self._connection.drain()
            self._connection.close()

    def abort(self) -> None:
        if self._owns_connection:
            self._connection.close()

    def _get_backend(self, _: torch.device) -> Any:
        """torch asks for one of its C++ backends only to learn what that can do."""
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._group_name)

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._group_desc

    def setGroupDesc(self, description: str) -> None:
        self._group_desc = description


@functools.cache
def _hide_from_compiler() -> None:
    """torch.compile would trace the methods that C++ calls. Importing it is slow, so this waits."""
    for cls in (ProcessGroup, Work):
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member):
                setattr(cls, name, torch.compiler.disable(member))


def _create(options: Any, _backend_options: object) -> ProcessGroup:
    _hide_from_compiler()
    try:
        return ProcessGroup(options)
    except Error as error:
        raise as_runtime_error(error) from None


def register() -> None:
    """Importing shardstep calls it, and so does a torch that has entry points for backends."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
