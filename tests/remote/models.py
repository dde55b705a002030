"""Models that are the same whole or split, and the hosts of their parts."""

import threading
import zlib

import torch
from torch import nn

import shardstep


def seeded(name, make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(zlib.crc32(name.encode()))
        return make()


class Cells(nn.ModuleList):
    """200 parameters."""

    def __init__(self):
        super().__init__(nn.RNNCell(4, 3) for _ in range(50))

    def forward(self, x, state=None):
        return torch.stack([c(x, None if state is None else state[i]) for i, c in enumerate(self)])


class Recurrent(nn.Module):
    PARTS = tuple(f"cells-{i}" for i in range(5))

    def __init__(self, part):
        super().__init__()
        self.first = seeded("first", lambda: nn.Linear(2, 4))
        self.parts = nn.ModuleList(map(part, self.PARTS))
        self.last = seeded("last", lambda: nn.Linear(5 * 50 * 3, 2))

    def forward(self, batch):
        states = [None] * len(self.parts)
        for x in batch.unbind(1):
            pairs = list(zip(self.parts, states, strict=True))
            x = self.first(x)
            if isinstance(self.parts[0], shardstep.RemoteModule):
                futures = [part.forward_async(x, state) for part, state in pairs]
                states = [future.wait() for future in futures]
            else:
                states = [part(x, state) for part, state in pairs]
        return self.last(torch.cat(states).transpose(0, 1).flatten(1))


def sandwich(part):
    first, last = seeded("ends", lambda: (nn.Linear(2, 8), nn.Linear(8, 2)))
    return nn.Sequential(first, nn.Tanh(), part("middle"), nn.Flatten(), last)


def local_part(name):
    if name != "middle":
        return seeded(name, Cells)

    def make():
        # The wide layer is several chunks, and no bias comes before the norm.
        wide = nn.Linear(8, 9000, bias=False), nn.Tanh(), nn.Linear(9000, 8, bias=False)
        return nn.Sequential(*wide, nn.BatchNorm1d(8))

    return seeded(name, make)


def stock(parameters, kind="Adam"):
    settings = {"lr": 0.01, "momentum": 0.9} if kind == "SGD" else {"lr": 1e-3}
    return getattr(torch.optim, kind)(parameters, **settings)


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def host_parts(*names, kind="Adam", scheduled=False, **settings):
    """Serves each in a thread, and then prints the sum of its weights."""
    errors = []

    def serve(name, module):
        optimizer = stock(module.parameters(), kind)
        scheduler = decay(optimizer) if scheduled else None
        try:
            shardstep.serve(name, module, optimizer, scheduler=scheduler, **settings)
        except shardstep.Error as error:
            errors.append(error)
        print(f"{name} holds {checksum(module.state_dict())}")

    threads = [threading.Thread(target=serve, args=(name, local_part(name))) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def checksum(state):
    return zlib.crc32(b"".join(state[name].numpy().tobytes() for name in sorted(state)))


def loss_of(model, step, rank=0):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    is_recurrent = isinstance(getattr(model, "module", model), Recurrent)
    x = torch.randn((6, 3, 2) if is_recurrent else (6, 2), generator=generator)
    return nn.functional.mse_loss(model(x), torch.randn(6, 2, generator=generator))
