"""Python processes that start in milliseconds, as forks of one that has imported torch."""

import gc
import multiprocessing
import os

import torch

CONTEXT = multiprocessing.get_context("forkserver")
# The first optimizer of a process imports torch._dynamo, and test modules import pytest.
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "shardstep", "pytest"])


def become_a_worker(variables):
    """A fork calls this first. It gets one thread, and only these environment variables."""
    gc.freeze()  # A collection would visit, and so copy, all that was imported.
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
