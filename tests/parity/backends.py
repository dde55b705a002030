"""One interface over DDP and Shardstep, so that each parity case is written once."""

import contextlib
import itertools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.parity.net import CHUNK_BYTES, Net, batches


class Run:
    """One rank's run of one case. `net` is what to call, and `model` the plain module."""

    def __init__(self, device):
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.device = device
        self.inputs, self.targets = (tensor.to(device) for tensor in batches(self.rank))
        self.optimizers = []
        self.observed = {}
        """Further tensors that must match."""

    def new_net(self, seed=None):
        return Net(self.rank if seed is None else seed).to(self.device)

    def loss(self, batch, dtype=torch.float32, **arguments):
        outputs = self.net(self.inputs[batch].to(dtype), **arguments)
        return mse_loss(outputs.float(), self.targets[batch])

    def train(self, optimizer, steps, before_step=None, after_step=None, **arguments):
        for step in steps:
            optimizer.zero_grad()
            self.loss(step, **arguments).backward()
            if before_step:
                before_step()
            optimizer.step()
            if after_step:
                after_step()

    def finish(self):
        """Every weight, buffer and piece of optimizer state, by name."""
        named = itertools.chain(self.model.named_parameters(), self.model.named_buffers())
        result = {name: tensor.detach() for name, tensor in named} | self.observed
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                result |= {f"state.{number}.{index}.{key}": value for key, value in state.items()}
        return {name: tensor.cpu() for name, tensor in result.items()}


class Ddp(Run):
    def start(self, model, *stock, compiled=False, local_frozen=False, **ddp_settings):
        self.model = model
        self._ddp_settings = ddp_settings
        self.rewrap()
        if compiled:
            self.net = torch.compile(self.net, backend="aot_eager")
        self.optimizers = list(stock)
        return stock[0] if len(stock) == 1 else stock

    def rewrap(self):
        """DDP must be made again to see a change in which parameters train."""
        self.net = None
        self.net = DistributedDataParallel(self.model, **self._ddp_settings)

    def clip(self, max_norm):
        self._norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm).item()

    def grad_norm(self):
        return self._norm

    def no_sync(self):
        return self.net.no_sync()

    def average_gradients(self):
        """Backward has done it."""

    def push_weights(self):
        for parameter in self.model.parameters():
            dist.broadcast(parameter.data, 0)

    def grad_scaler(self, **settings):
        return torch.amp.GradScaler(self.device, **settings)

    def uneven_inputs(self):
        return self.net.join()

    def step_on_sum(self, loss, samples):
        total = torch.tensor(samples)
        dist.all_reduce(total)
        (loss * (self.world_size / total.item())).backward()
        self.optimizers[0].step()

    def start_low_precision(self, model, make_optimizer):
        """The usual recipe: float32 copies are stepped, and rounded into the model."""
        self.start(model)
        masters = [p.detach().float() for p in model.parameters()]
        optimizer = make_optimizer(masters)

        def take_gradients(*_):
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad.float(), None

        def give_weights(*_):
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)

        optimizer.register_step_pre_hook(take_gradients)
        optimizer.register_step_post_hook(give_weights)
        self.optimizers = [optimizer]
        return optimizer


class Shardstep(Run):
    def __init__(self, device, **placement):
        super().__init__(device)
        self._placement = placement
        self._names = map(str, itertools.count())

    def start(self, model, *stock, compiled=False, local_frozen=False, **_ddp_settings):
        self.close()
        self.model = model
        self.net = torch.compile(model, backend="aot_eager") if compiled else model
        settings = {"chunk_bytes": CHUNK_BYTES, "local_frozen": local_frozen, **self._placement}
        self.optimizers = [
            shardstep.DistributedOptimizer(self.net, optimizer, name=next(self._names), **settings)
            for optimizer in stock
        ]
        return self.optimizers[0] if len(stock) == 1 else self.optimizers

    def rewrap(self):
        """Not needed."""

    def clip(self, max_norm):
        self.optimizers[0].clip_grad_norm_(max_norm)

    def grad_norm(self):
        return self.optimizers[0].job.grad_norm

    def no_sync(self):
        return self.optimizers[0].no_sync()

    def average_gradients(self):
        self.optimizers[0].average_gradients()

    def push_weights(self):
        self.optimizers[0].job.push_weights()

    def grad_scaler(self, **settings):
        return shardstep.GradScaler(self.device, **settings)

    @contextlib.contextmanager
    def uneven_inputs(self):
        yield
        self.optimizers[0].job.join()

    def step_on_sum(self, loss, samples):
        loss.backward()
        self.optimizers[0].step(samples=samples)

    def start_low_precision(self, model, make_optimizer):
        return self.start(model, make_optimizer(model.parameters()))

    def close(self):
        for optimizer in self.optimizers:
            optimizer.close()

    def finish(self):
        result = super().finish()
        self.close()
        return result


class DdpWithoutMasters(Ddp):
    def start_low_precision(self, model, make_optimizer):
        return self.start(model, make_optimizer(model.parameters()))


class OnWorkers(Shardstep):
    """It uses torch's own tools, and its oracle is DdpWithoutMasters."""

    def __init__(self, device, **placement):
        super().__init__(device, step_on="workers", **placement)

    clip = Ddp.clip
    grad_norm = Ddp.grad_norm
    grad_scaler = Ddp.grad_scaler
    average_gradients = Ddp.average_gradients


class Unsynchronised(Shardstep):
    """The control: every rank is a job of its own."""

    def __init__(self, device):
        job = f"{os.environ['SHARDSTEP_JOB']}-alone-{dist.get_rank()}"
        super().__init__(device, job=job, rank=0, world_size=1)


def run_case(backend, case, *devices):
    """Ranks take `devices` in turn. Each is "cpu", "cuda", or "test" for the test device."""
    device = devices[dist.get_rank() % len(devices)] if devices else "cpu"
    variables = {"SHARDSTEP_TEST_DEVICE": str(len(case.__name__))} if device == "test" else {}
    # With TF32 or its fastest algorithms, cuDNN would magnify differences in the last bit.
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with mock.patch.dict(os.environ, variables), exact:
        run = backend("cpu" if device == "test" else device)
        case(run)
        return run.finish()


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        torch.testing.assert_close(
            actual[key].double(),
            value.double(),
            rtol=0,
            atol=tolerance,
            msg=lambda text, key=key: f"{key}: {text}",
        )


def assert_all_match(results, expected, tolerance):
    """Rank 0 is close to `expected`, and the other ranks equal rank 0."""
    assert_close(results[0], expected, tolerance)
    for result in results[1:]:
        assert_close(result, results[0], 0)
