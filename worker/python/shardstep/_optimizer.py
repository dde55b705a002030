"""The optimizer that a training script switches to."""

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace, TracebackType
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn, optim

from . import _core
from ._errors import Error, UsageError
from ._frameworks import require_adapter
from ._job import Job
from ._local import Island, LocalReplica, place_of_island
from ._model_adapter import ModelAdapter, optimizer_name, unknown_class
from ._optimizer_list import OptimizerList, members_of
from ._optimizer_state import UNSENT_EDIT, StateBridge, StateDict, is_only_initializing
from ._options import make_options
from ._overlap import check_for_overlap
from ._replica import Replica
from ._tables import Table


def _leave(
    core: _core.WorkerCore, stock: optim.Optimizer, model: ModelAdapter, state: StateBridge | None
) -> None:
    if model.overlap.is_guarding():  # The script may go on to use the model.
        with contextlib.suppress(Error):
            core.finish_step()
    core.drop()
    model.unhook()
    if state is not None:
        state.unhook()
    for each in members_of(stock):
        vars(each).pop("add_param_group", None)


def _add_param_group(
    stock: optim.Optimizer, model: ModelAdapter, core: _core.WorkerCore, param_group: dict[str, Any]
) -> None:
    type(stock).add_param_group(stock, param_group)
    model.on_group_added()
    core.on_group_added()


class DistributedOptimizer(optim.Optimizer):
    """Trains a model with the other workers of a job, with the results that DDP would give.

    It is a real ``torch.optim.Optimizer``, and the model is not wrapped. In a fixed job the
    constructor returns once every rank has arrived, with rank 0's weights and buffers in the model,
    or a checkpoint's. Every rank then makes the same calls in the same order, except where a method
    says otherwise. A ``with`` block calls ``close()``, unless an exception ends it.

    Most arguments that are left as None are read from the environment, such as ``slots`` from
    SHARDSTEP_SLOTS. [Settings](settings.md) has each one's variable, default and range.

    Args:
        model: The module that holds every parameter that ``optimizer`` has or will have.
        optimizer: Any ``torch.optim.Optimizer``, or a list of them that step together. Its
            ``param_groups`` are shared with this wrapper, so a scheduler may be built on either.
            Leave it out if the model has only tables and remote modules.
        step_on: Where the optimizer runs. With "servers", the servers hold its state, starting from
            rank 0's. That is the default for ``SGD``, ``Adam``, ``AdamW``, ``Adagrad``, ``RMSprop``
            and ``SparseAdam``; the servers run no other class, and no subclass. With "workers",
            every rank runs the wrapped optimizer and keeps its state, the same calls work, and
            ``.grad`` is the average when ``backward()`` returns.
        name: Tells apart two optimizers of one script. Each is a job of its own, "JOB/NAME".
        servers: "host:port,host:port" or a list, in the same order on every worker.
        job: The job's name. Workers that give the same name train together, and a later run with
            that name resumes.
        rank: This worker's rank. Default: ``shardstep.rank()``.
        world_size: The number of workers. Default: ``shardstep.world_size()``.
        timeout: Seconds to wait for the job to start, and for a silent peer. Waiting for a peer
            that is alive has no limit.
        chunk_bytes: The most bytes of tensors in one message.
        broadcast_buffers: Whether every worker gets rank 0's buffers, at the start and each step.
        local_frozen: Keeps the parameters that are frozen now off the servers. Workers then only
            compare hashes of them, and they can never be trained.
        resume: If the servers have a checkpoint of the job, "allow" resumes from it and says so,
            and "never" refuses to. "must" refuses to start without one.
        checkpoint_every: Steps between checkpoints; 0 is never.
        checkpoint_seconds: The most seconds between checkpoints; 0 is no limit.
        checkpoint_keep: How many of the newest checkpoints stay on disk.
        mode: "sync"; "async" for Hogwild, where no worker waits for another; or "local" for slow
            links, where each takes many steps by itself. Only "sync" gives DDP's results.
        max_staleness: For "async": the most updates that may come between a worker's read of the
            weights and its own update.
        scale_by_staleness: For "async": divides each update's rate by one more than its staleness.
        slots: Makes the job elastic: a step is this many gradients, whichever workers compute them.
            See [`Job.loader`][]. For "local" it is the most workers at once.
        seed: Seeds the random generators and the order of the data in ``job.loader()`` and
            ``job.slots()``.
        ema_decay: Has the servers keep a moving average of the model: see [`ema_state_dict`][].
        worker_name: What logs, errors and the status call this worker of an elastic, asynchronous
            or local job.
        grace: Seconds for which an elastic worker's loop puts off a SIGTERM, to deliver its slot
            first. A script's own handler is left alone. For "local", seconds for which a round
            waits for a slow worker.
        token_file: A file with the cluster's token.
        key_file: A file with a client's key.
        shared_memory: The most bytes of gradients to put in memory that is shared with servers on
            this host; 0 is TCP only.
        connections: The number of TCP connections to each server.
        wire: The format in which tensors travel: "fp32", or one that rounds them to save traffic:
            "bf16", "bf16-gradients", "bf16-weights", "int8", or for "local" also "int4".
        host_sums: Whether the workers of a host sum their gradients before they send them: "on",
            "off", or "auto", which is on for a new fixed job on several hosts.
        overlap: Has ``step()`` return before the new weights are in. The first use of each
            parameter waits for it, so results do not change. For fixed jobs and eager models.
        local_steps: For "local": the steps between two synchronisations of a weight.
        outer_lr: For "local": the rate of the servers' SGD over the workers' mean change.
        outer_momentum: For "local": the Nesterov momentum of the servers' SGD.
        fragments: For "local": the number of parts of the model that are synchronised in turn.
        delay: For "local": the steps for which a worker trains on while a fragment is away. The
            answer is then merged half and half with the worker's weights; with 0 it replaces them.
        replicas: On how many servers each shard and each checkpoint is kept. With 2, and three
            servers or more, the job outlives any one server.
        island: For "local": a process group whose ranks train as one under DDP, and are one worker
            of the job. Default: the group of ``model``, if that is a ``DistributedDataParallel``.

    Raises:
        UsageError: A setting is wrong, or does not go with the others or with the model.
        UnavailableError: A server or a rank has not arrived within ``timeout``.
        MismatchError: The ranks disagree, or the model does not fit the job's checkpoint.
    """

    # Makes a stock GradScaler call step() even after an overflow, so that the job hears of it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer] | None = None,
        *,
        step_on: str | None = None,
        name: str = "",
        servers: str | Sequence[str] | None = None,
        job: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
        chunk_bytes: int | None = None,
        broadcast_buffers: bool = True,
        local_frozen: bool = False,
        resume: str | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float | None = None,
        checkpoint_keep: int | None = None,
        mode: str | None = None,
        max_staleness: int | None = None,
        scale_by_staleness: bool = False,
        slots: int | None = None,
        seed: int = 0,
        ema_decay: float | None = None,
        worker_name: str | None = None,
        grace: float | None = None,
        token_file: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        shared_memory: int | None = None,
        connections: int | None = None,
        wire: str | None = None,
        host_sums: str | None = None,
        overlap: bool = False,
        local_steps: int | None = None,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        fragments: int | None = None,
        delay: int | None = None,
        replicas: int | None = None,
        island: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        require_adapter(self)
        if optimizer is None:
            if any(parameter.requires_grad for parameter in model.parameters()):
                raise UsageError("the model has parameters to train, so it needs an optimizer.")
            optimizer = optim.SGD([{"params": []}])
        if not isinstance(optimizer, optim.Optimizer):
            members = list(optimizer) if isinstance(optimizer, list | tuple) else []
            optimizer = OptimizerList(members)
        arguments = dict(locals())
        is_local = _core.has_local_steps(make_options(arguments))
        if is_local and isinstance(model, nn.parallel.DistributedDataParallel):
            island, model = island or model.process_group, model.module
        if island is not None and not is_local:
            raise UsageError('an island is only for the mode "local".')
        if island is not None and rank is None and world_size is None:
            arguments |= place_of_island(island)
        options = make_options(arguments)
        on_workers = _core.choose_workers(options, unknown_class(optimizer))
        adapter_class = LocalReplica if is_local else Replica if on_workers else ModelAdapter
        adapter = adapter_class(model, optimizer, broadcast_buffers)
        if overlap:
            check_for_overlap(model)
        # The base class insists on making groups of its own, which are then dropped.
        self._stock: Any = SimpleNamespace()
        super().__init__([{"params": []}], {})
        self.defaults = optimizer.defaults
        self._stock = optimizer
        # One set of hooks, so that it does not matter on which of the two a script puts one.
        # Where both step, each keeps its own for that.
        shared = ("state_dict_pre_hooks", "state_dict_post_hooks") if on_workers else "_hooks"
        vars(self).update({k: v for k, v in vars(optimizer).items() if k.endswith(shared)})

        kind = "OnWorkers" if on_workers else optimizer_name(optimizer)
        if island is not None and isinstance(adapter, LocalReplica):
            self._worker_core = cast(_core.WorkerCore, Island(options, adapter, island))
        else:
            self._worker_core = _core.WorkerCore(options, kind, adapter)
        self._state = None if on_workers else StateBridge(optimizer, adapter, self._worker_core)
        self.job = Job(self._worker_core, members_of(optimizer), self._state, adapter)
        """This worker's [`Job`][]: its step, loops, metrics and checkpoints."""
        adapter.hook(self._worker_core)
        for each in members_of(optimizer):
            add = functools.partial(_add_param_group, each, adapter, self._worker_core)
            vars(each)["add_param_group"] = add
        vars(self)["add_param_group"] = optimizer.add_param_group
        self._leave = weakref.finalize(
            self, _leave, self._worker_core, optimizer, adapter, self._state
        )
        self._adapter = adapter
        self._ema_in_hook: tuple[int, dict[str, Tensor]] | None = None
        if overlap:
            self._worker_core.allow_overlap()

    def __getattr__(self, name: str) -> Any:
        """What else the wrapped optimizer has, such as a schedule-free one's train() and eval()."""
        if name.startswith("_") or not hasattr(self._stock, name):
            raise AttributeError(f"'DistributedOptimizer' object has no attribute {name!r}")
        return getattr(self._stock, name)

    # A property, because load_state_dict() rebinds the wrapped optimizer's list.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The wrapped optimizer's parameter groups. It is the same list, and not a copy."""
        groups: list[dict[str, Any]] = self._stock.param_groups
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._stock.param_groups = groups

    @property
    def state(self) -> Any:
        """The optimizer's state by parameter, as in ``torch.optim``.

        If the servers step, the first read in each step downloads it and the next step uploads any
        edit. Every rank must make the same edits. In an elastic or asynchronous job an edit raises
        ``UsageError``.
        """
        return self._stock.state

    @state.setter
    def state(self, state: Any) -> None:
        self._stock.state = state

    def step(self, closure: Callable[[], Any] | None = None, *, samples: int | None = None) -> Any:
        """Steps with the gradients averaged over all ranks, and installs the new weights.

        If the servers step, each ``.grad`` stays this rank's own.

        Args:
            closure: Computes the loss and runs backward, as in ``torch.optim``.
            samples: For a loss that is a sum over items: how many this rank has summed. The step
                then divides by the total over all ranks, and not by the number of ranks.

        Returns:
            What ``closure`` returns, or None.
        """
        require_adapter(self)
        samples = None if samples is None else int(samples)
        self._ema_in_hook = None
        with self.job._stepping():
            if isinstance(self._adapter, Replica):
                scaling = vars(self).get("found_inf"), vars(self).get("grad_scale")
                loss = self._adapter.step(self._worker_core, closure, samples, *scaling)
            elif self._state is not None:
                loss = self._step_on_servers(self._state, closure, samples)
        for each in members_of(self._stock):
            vars(each)["_opt_called"] = True  # Or a scheduler on it warns that it never stepped.
        return loss

    def _step_on_servers(
        self, state: StateBridge, closure: Callable[[], Any] | None, samples: int | None
    ) -> Any:
        if hasattr(self, "found_inf"):
            del self.found_inf
            raise UsageError(
                "torch.amp.GradScaler sees only this rank's gradients, so ranks would disagree on "
                'overflows and on the scale. Use shardstep.GradScaler, or step_on="workers".'
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if is_only_initializing(self._stock, self._adapter, self._worker_core):
            state.initialize()
            return loss
        state.send_edits()
        with self._blaming_ddp():
            stays_open = self._worker_core.take_step(samples)
        if stays_open:
            model = self._adapter
            model.overlap.guard(
                self._worker_core, ((model.index_of(p), p) for p in model.optimized())
            )
        return loss

    @contextlib.contextmanager
    def _blaming_ddp(self) -> Iterator[None]:
        """To the core, DDP's averaging looks like the script's edit of the gradients."""
        try:
            yield
        except UsageError:
            if not self._adapter.is_inside_ddp():
                raise
            raise UsageError(
                "the model was wrapped in DistributedDataParallel after the optimizer was made, "
                "and both would average its gradients. Leave that wrap out, or the setting that "
                "has a framework make it."
            ) from None

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients as in ``torch.optim``, and those of tables and remote modules."""
        self._worker_core.forget_gradients(set_to_none)
        self._stock.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which backward sends nothing, for accumulating gradients.

        It saves traffic, and changes no result.
        """
        was_holding = self._worker_core.hold_gradients(True)
        try:
            yield
        finally:
            self._worker_core.hold_gradients(was_holding)

    def clip_grad_norm_(self, max_norm: float) -> None:
        """Makes the next step clip the averaged gradient to a 2-norm of ``max_norm``.

        Call it after the last backward. It returns nothing: after the step, [`Job.grad_norm`][] has
        the norm.
        """
        self._worker_core.clip(float(max_norm))

    def average_gradients(self, *, samples: int | None = None) -> None:
        """Writes the averaged gradients into ``.grad``, as DDP's backward does.

        The next step applies them as the script then leaves them, so any tool for gradients works.
        It costs one more round trip.

        Args:
            samples: As for ``step()``. Give it to one of the two calls.

        Raises:
            UsageError: The job is elastic or asynchronous, or the model has sparse embeddings,
                tables or remote modules.
        """
        with self._blaming_ddp():
            self._worker_core.average_gradients(None if samples is None else int(samples))

    def fetch_rows(self, ids: Mapping[Any, Tensor]) -> None:
        """Fetches rows of several tables in one round trip, for use until the next step.

        One rank alone may call it.

        Args:
            ids: Maps each ``shardstep.Embedding`` or ``EmbeddingBag`` to the ids to fetch.
        """
        self._worker_core.fetch_rows(self._numbered(ids), False)

    def prefetch_rows(self, ids: Mapping[Any, Tensor]) -> None:
        """Has the next step bring back these rows, as it leaves them, at no further round trip.

        One rank alone may call it. It does nothing in an elastic job, or under ``max_staleness``.

        Args:
            ids: Maps each ``shardstep.Embedding`` or ``EmbeddingBag`` to the next batch's ids.
        """
        self._worker_core.fetch_rows(self._numbered(ids), True)

    def _numbered(self, ids: Mapping[Any, Tensor]) -> dict[int, Tensor]:
        for table in ids:
            if not isinstance(table, Table) or table._worker_core() is not self._worker_core:
                raise UsageError(f"{table!r} is not a table of this optimizer's model.")
        return {table._binding.index: table._on_host(ids[table]) for table in ids}

    def state_dict(self) -> StateDict:
        """Returns the optimizer's state, in the wrapped optimizer's format.

        One rank alone may call it. If the servers step, it downloads their state, so call it before
        ``close()``.
        """
        self._refuse_after_close()
        state: StateDict = self._stock.state_dict()
        return state

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a state in the wrapped optimizer's format.

        Every rank calls it. If the servers step, rank 0's state becomes theirs.

        Raises:
            UsageError: The job is elastic or asynchronous. Load the state before wrapping.
        """
        self._refuse_after_close()
        self._stock.load_state_dict(state_dict)

    def ema_state_dict(self) -> dict[str, Tensor]:
        """Returns the model's ``state_dict()`` with the moving average for its values.

        It needs ``ema_decay``. After every step, the average of each parameter and float32 buffer
        becomes ``ema_decay * average + (1 - ema_decay) * value``. One rank alone may call it. The
        batches of one validation get the same tensors, which are fetched once.
        """
        core, entries = self._worker_core, self._adapter.entries
        if core.is_in_hook and self._ema_in_hook and self._ema_in_hook[0] == core.weights_serial():
            return dict(self._ema_in_hook[1])
        averages: dict[int, Tensor] = {}

        def create(index: int) -> Tensor:
            shape = entries[index].tensor.shape
            return averages.setdefault(index, torch.empty(shape, dtype=torch.float32, device="cpu"))

        core.read_ema(create)
        state = self._adapter.state_dict_with(averages)
        self._ema_in_hook = (core.weights_serial(), state) if core.is_in_hook else None
        return dict(state)

    def _refuse_after_close(self) -> None:
        if self._state is not None and not self._leave.alive:
            raise UsageError("the optimizer's state ended with its job. Use it before close().")

    def close(self) -> None:
        """Leaves the job, and returns once the final weights are checkpointed and in the model.

        In a fixed job it does what [`Job.join`][] does first, and so waits for every rank. In a
        local job it waits until every worker has called it. In an elastic or asynchronous job it
        waits for no other worker.
        """
        if self._leave.alive:
            if self._state is not None and self._state.is_edited():
                warnings.warn(UNSENT_EDIT, stacklevel=2)
            self.job._registered.note_data_positions()
            self._worker_core.close()
            self._leave()

    def __enter__(self) -> "DistributedOptimizer":
        return self

    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._worker_core.abandon(f"raised {error!r}")
            self._leave()

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a DistributedOptimizer belongs to one process and cannot be pickled or copied. Save "
            "its state_dict(), and make one inside each worker."
        )
