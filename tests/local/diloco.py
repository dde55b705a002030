"""DiLoCo and its streaming form, written out on Gloo."""

import math

import torch
import torch.distributed as dist
from torch import optim


def fragments_of(parameters, count):
    """A tensor goes where its middle element falls."""
    total, before, fragments = sum(p.numel() for p in parameters), 0, [[] for _ in range(count)]
    for parameter in parameters:
        fragments[(before + parameter.numel() // 2) * count // total].append(parameter)
        before += parameter.numel()
    return fragments


class DiLoCo:
    """Call step() after each of the inner optimizer's. Every rank has the same weight."""

    def __init__(self, model, local_steps, outer_lr, outer_momentum, fragments, delay):
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, 0)
        trained = [p for p in model.parameters() if p.requires_grad]
        self._fragments = fragments_of(trained, fragments)
        self._buffers = list(model.buffers())
        self._global = {t: t.detach().clone() for t in (*trained, *self._buffers)}
        self._outer = optim.SGD(
            [self._global[p] for p in trained],
            outer_lr,
            outer_momentum,
            nesterov=outer_momentum > 0,
        )
        self._due = {
            math.ceil((f + 1) * local_steps / fragments) % local_steps: f for f in range(fragments)
        }
        self._period, self._delay = local_steps, delay
        self._steps = 0
        self._sent_at = [0] * fragments
        self._away = None

    def _mean_change(self, parameter):
        change = self._global[parameter] - parameter
        dist.all_reduce(change)
        return change / dist.get_world_size()

    def _buffers_of(self, fragment):
        return self._buffers if fragment == len(self._fragments) - 1 else []

    def _send_buffers(self, fragment):
        for buffer in self._buffers_of(fragment):
            dist.broadcast(self._global[buffer].copy_(buffer), 0)

    def _merge(self):
        fragment, self._away = self._away, None
        for parameter in self._fragments[fragment]:
            parameter.lerp_(self._global[parameter], 0.5 if self._delay else 1.0)
        for buffer in self._buffers_of(fragment):
            buffer.copy_(self._global[buffer])

    @torch.no_grad()
    def step(self):
        self._steps += 1
        if self._away is not None and self._steps == self._sent_at[self._away] + self._delay:
            self._merge()
        if (fragment := self._due.get(self._steps % self._period)) is None:
            return
        self._outer.zero_grad()
        for parameter in self._fragments[fragment]:
            self._global[parameter].grad = self._mean_change(parameter)
        self._outer.step()
        self._send_buffers(fragment)
        self._away, self._sent_at[fragment] = fragment, self._steps
        if self._delay == 0:
            self._merge()

    @torch.no_grad()
    def close(self):
        """What has been learnt since a fragment's last round is averaged."""
        if self._away is not None:
            self._merge()
        for fragment, parameters in enumerate(self._fragments):
            if self._sent_at[fragment] == self._steps:
                continue
            for parameter in parameters:
                self._global[parameter] -= self._mean_change(parameter)
            self._send_buffers(fragment)
        for tensor, values in self._global.items():
            tensor.copy_(values)
