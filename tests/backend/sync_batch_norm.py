"""torch's SyncBatchNorm on any device.

Its kernels exist only for GPUs. Elsewhere these stand in for them, and the rest is torch's own.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.modules._functions import SyncBatchNorm


def _stats(inputs, eps):
    return inputs.mean(0), (inputs.var(0, correction=0) + eps).rsqrt()


def _gather_stats(_inputs, means, inverse_stds, _mean, _variance, _momentum, _eps, counts):
    shares = counts[:, None] / counts.sum()
    mean = (shares * means).sum(0)
    return mean, (shares * (inverse_stds**-2 + (means - mean) ** 2)).sum(0).rsqrt()


def _normalize(inputs, weight, bias, mean, inverse_std, _eps):
    return (inputs - mean) * inverse_std * weight + bias


def _backward_sums(gradient, inputs, mean, inverse_std, *_):
    plain, centred = gradient.sum(0), (gradient * (inputs - mean)).sum(0)
    return plain, centred, centred * inverse_std, plain


def _backward(gradient, inputs, mean, inverse_std, weight, plain, centred, counts):
    correction = (plain + (inputs - mean) * inverse_std**2 * centred) / counts.sum()
    return (gradient - correction) * inverse_std * weight


_KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}


def check_against_one_large_batch(device="cpu"):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    counts = [4 + 3 * each for each in range(size)]
    inputs, upstream = torch.randn(2, sum(counts), 5).to(device)
    weight, bias = torch.randn(2, 5).to(device)
    expected = torch.nn.functional.batch_norm(
        inputs.requires_grad_(), None, None, weight, bias, True
    )
    expected.backward(upstream)

    own = inputs.detach().split(counts)[rank].requires_grad_()
    with mock.patch.multiple(torch, **_KERNELS) if device == "cpu" else contextlib.nullcontext():
        outputs = SyncBatchNorm.apply(
            own, weight, bias, None, None, 1e-5, 0.1, dist.group.WORLD, size
        )
        outputs.backward(upstream.split(counts)[rank])
    torch.testing.assert_close(outputs, expected.split(counts)[rank], rtol=0, atol=1e-5)
    torch.testing.assert_close(own.grad, inputs.grad.split(counts)[rank], rtol=0, atol=1e-5)
