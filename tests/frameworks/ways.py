"""The ways in which one script is run, and how their results are compared."""

from typing import NamedTuple

import pytest
import torch

TOLERANCE = 1e-5


class Way(NamedTuple):
    backend: str
    step_on: str | None = None
    """Of the adapter's optimizer. Without it there is no adapter, and the framework uses DDP."""

    def __str__(self):
        return f"{self.backend}-{self.step_on or 'ddp'}"

    @property
    def keywords(self):
        """For the adapter's class, or none for the framework's own."""
        return {"shardstep_options": {"step_on": self.step_on}} if self.step_on else {}


GLOO = Way("gloo")
BACKEND = Way("shardstep")
ON_SERVERS = Way("gloo", "servers")
ON_WORKERS = Way("gloo", "workers")

every_way = pytest.mark.parametrize(
    ("size", "way"),
    [
        *((size, way) for size in (2, 3) for way in (BACKEND, ON_SERVERS, ON_WORKERS)),
        (2, Way("shardstep", "servers")),
    ],
    ids=str,
)
both_adapter_ways = pytest.mark.parametrize("way", [ON_SERVERS, ON_WORKERS], ids=str)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)
