"""What torch.distributed promises of its collectives. Every rank runs each check, on any backend.

A rank can work out every other rank's input, so each knows the right result by itself.
"""

import functools
import itertools

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

CHECKS = {}
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128)
SHAPES = ((), (0,), (3, 5), (40_003,))
"""The last is cut into many pieces."""


def check(function):
    CHECKS[function.__name__] = function
    return function


class World:
    def __init__(self, device):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.ranks = range(self.size)
        self.device = device

    def input_of(self, rank, shape=(3, 5), dtype=torch.float32):
        """Small whole numbers, so that every dtype adds and multiplies them exactly."""
        generator = torch.Generator().manual_seed(rank)
        values = torch.randint(0 if dtype == torch.uint8 else -3, 4, shape, generator=generator)
        return (values * (1 + 2j) if dtype.is_complex else values).to(self.device, dtype)

    def inputs(self, *layout):
        return [self.input_of(rank, *layout) for rank in self.ranks]

    def blanks(self, *layout):
        return [torch.zeros_like(each) for each in self.inputs(*layout)]


def run_check(name, device="cpu"):
    CHECKS[name](World(device))


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@check
def all_reduce(world):
    operations = [
        (ReduceOp.SUM, torch.add, DTYPES),
        (ReduceOp.PRODUCT, torch.mul, FLOATS + INTEGERS),
        (ReduceOp.MIN, torch.minimum, (*FLOATS, *INTEGERS, torch.bool)),
        (ReduceOp.MAX, torch.maximum, (*FLOATS, *INTEGERS, torch.bool)),
        (ReduceOp.BAND, torch.bitwise_and, INTEGERS),
        (ReduceOp.BOR, torch.bitwise_or, INTEGERS),
        (ReduceOp.BXOR, torch.bitwise_xor, INTEGERS),
    ]
    for operation, combine, dtypes in operations:
        for layout in itertools.product(SHAPES, dtypes):
            tensor = world.input_of(world.rank, *layout)
            dist.all_reduce(tensor, operation)
            same(tensor, functools.reduce(combine, world.inputs(*layout)))


@check
def average(world):
    tensor = world.input_of(world.rank)
    dist.all_reduce(tensor, ReduceOp.AVG)
    torch.testing.assert_close(tensor, sum(world.inputs()) / world.size)


@check
def non_finite_values_pass_through(world):
    values = [torch.inf, torch.nan, 1] if world.rank == 1 else [1.0, 1, 1]
    tensor = torch.tensor(values, device=world.device)
    dist.all_reduce(tensor)
    same(tensor.cpu(), torch.tensor([torch.inf, torch.nan, world.size]))


@check
def other_layouts(world):
    transposed = world.input_of(world.rank).t()
    parameter = torch.nn.Parameter(world.input_of(world.rank))
    unaligned = world.input_of(world.rank, (9,))[1:]
    for tensor in (transposed, parameter, unaligned):
        dist.all_reduce(tensor)
    same(transposed, sum(world.inputs()).t())
    same(parameter.data, sum(world.inputs()))
    same(unaligned, sum(world.inputs((9,)))[1:])
    with torch.inference_mode():
        tensor = world.input_of(world.rank)
        dist.all_reduce(tensor)
        same(tensor, sum(world.inputs()))


@check
def reduce(world):
    for root, shape in itertools.product(world.ranks, SHAPES):
        tensor = world.input_of(world.rank, shape)
        dist.reduce(tensor, root)
        if world.rank == root:
            same(tensor, sum(world.inputs(shape)))


@check
def broadcast(world):
    for root, *layout in itertools.product((0, world.size - 1), SHAPES, DTYPES):
        tensor = world.input_of(world.rank, *layout)
        dist.broadcast(tensor, root)
        same(tensor, world.input_of(root, *layout))


@check
def all_gather(world):
    for layout in itertools.product(SHAPES, DTYPES):
        outputs = world.blanks(*layout)
        dist.all_gather(outputs, world.input_of(world.rank, *layout))
        same(outputs, world.inputs(*layout))
    for shape in SHAPES[2:]:
        whole = torch.cat(world.blanks(shape))
        dist.all_gather_into_tensor(whole, world.input_of(world.rank, shape))
        same(whole, torch.cat(world.inputs(shape)))


@check
def gather_and_scatter(world):
    for root, shape in itertools.product(world.ranks, SHAPES):
        outputs = world.blanks(shape) if world.rank == root else None
        dist.gather(world.input_of(world.rank, shape), outputs, root)
        if outputs:
            same(outputs, world.inputs(shape))
        part = world.blanks(shape)[0]
        dist.scatter(part, outputs, root)
        same(part, world.input_of(world.rank, shape))


@check
def reduce_scatter(world):
    shape = (world.size * 5000,)
    expected = sum(world.inputs(shape)).chunk(world.size)[world.rank]
    for split in (False, True):
        given, output = world.input_of(world.rank, shape), torch.zeros_like(expected)
        if split:
            dist.reduce_scatter(output, list(given.chunk(world.size)))
        else:
            dist.reduce_scatter_tensor(output, given)
        same(output, expected)


@check
def all_to_all(world):
    shape = (2 * world.size, 3)
    expected = [each.chunk(world.size)[world.rank] for each in world.inputs(shape)]
    whole, parts = world.blanks(shape)[0], world.blanks((2, 3))
    dist.all_to_all_single(whole, world.input_of(world.rank, shape))
    dist.all_to_all(parts, list(world.input_of(world.rank, shape).chunk(world.size)))
    same((whole, parts), (torch.cat(expected), expected))

    # Every rank sends r rows to rank r, and so none to rank 0.
    rows = list(world.ranks)
    expected = [each.split(rows)[world.rank] for each in world.inputs((sum(rows), 3))]
    whole = torch.zeros_like(torch.cat(expected))
    given = world.input_of(world.rank, (sum(rows), 3))
    dist.all_to_all_single(whole, given, [world.rank] * world.size, rows)
    same(whole, torch.cat(expected))


@check
def objects(world):
    everybodys = [{"rank": rank, "text": "é" * 9000 * rank} for rank in world.ranks]
    own, last = everybodys[world.rank], world.size - 1
    gathered = [None] * world.size
    dist.all_gather_object(gathered, own)
    assert gathered == everybodys
    gathered = [None] * world.size if world.rank == last else None
    dist.gather_object(own, gathered, last)
    assert gathered == (everybodys if world.rank == last else None)
    box = [own, 7]
    dist.broadcast_object_list(box, last)
    assert box == [everybodys[last], 7]
    box = [None]
    dist.scatter_object_list(box, gathered, last)
    assert box == [own]


@check
def sparse(world):
    def rows_of(rank):
        """Rank 0 has none, and the others repeat one."""
        ids = torch.tensor([[rank, 7, rank][: 3 * rank]], dtype=torch.int64, device=world.device)
        values = world.input_of(rank, (ids.numel(), 2))
        return torch.sparse_coo_tensor(ids, values, (9, 2), check_invariants=True)

    tensor = rows_of(world.rank)
    dist.all_reduce(tensor)
    assert tensor.is_sparse
    same(tensor.to_dense(), sum(rows_of(rank).to_dense() for rank in world.ranks))


@check
def many_at_once(world):
    tensors = [world.input_of(world.rank, (1 + 500 * i,)) for i in range(40)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    barrier = dist.barrier(async_op=True)
    for work, tensor in reversed(list(zip(works, tensors, strict=True))):
        assert work.wait()
        assert work.is_completed()
        same(tensor, sum(world.inputs(tensor.shape)))
    barrier.wait()


@check
def futures(world):
    future = dist.all_reduce(world.input_of(world.rank), async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 2)
    torch.futures.wait_all([future, doubled])
    same(doubled.wait(), 2 * sum(world.inputs()))


@check
def subgroups(world):
    everybody = list(world.ranks)
    for members in ([0], [0, world.size - 1], everybody[1:], everybody):
        group = dist.new_group(members)
        if world.rank not in members:
            continue
        assert dist.get_process_group_ranks(group) == members
        inputs = [world.input_of(rank) for rank in members]
        total, copy = world.input_of(world.rank), world.input_of(world.rank)
        gathered = world.blanks()[: len(members)]
        dist.all_gather(gathered, total, group)
        dist.all_reduce(total, group=group)
        dist.broadcast(copy, members[-1], group)
        dist.barrier(group)
        same((gathered, total, copy), (inputs, sum(inputs), inputs[-1]))
        dist.destroy_process_group(group)


@check
def groups_need_no_common_order(world):
    groups = [dist.new_group(), dist.new_group()]
    tensors = [world.input_of(world.rank, (size,)) for size in (30_000, 7)]
    order = (0, 1) if world.rank == 0 else (1, 0)
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    for tensor, group in zip(tensors, groups, strict=True):
        same(tensor, sum(world.inputs(tensor.shape)))
        dist.destroy_process_group(group)


@check
def point_to_point(world):
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    short, long = world.blanks()[0], world.blanks(SHAPES[-1])[0]
    works = [
        dist.isend(world.input_of(world.rank), after, tag=1),
        dist.isend(world.input_of(world.rank, SHAPES[-1]), after, tag=2),
    ]
    assert dist.recv(long, before, tag=2) == before
    dist.recv(short, before, tag=1)
    for work in works:
        work.wait()
    same((short, long), (world.input_of(before), world.input_of(before, SHAPES[-1])))

    own, received = world.input_of(world.rank), world.blanks()[0]
    swap = [dist.P2POp(dist.isend, own, before), dist.P2POp(dist.irecv, received, after)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    same(received, world.input_of(after))
