import contextlib

import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def groups(servers, rank_groups, tmp_path_factory):
    """By backend and size. "test-device" is ours, with tensors on the simulated device.

    "two-hosts" is ours too, with two ranks that sum on their host.
    """
    folder = tmp_path_factory.mktemp("backend")
    with contextlib.ExitStack() as stack:

        def make(size, **variables):
            variables["SHARDSTEP_CHUNK_BYTES"] = 16384
            return stack.enter_context(Ranks(size, servers, folder, "shardstep", **variables))

        yield {
            **{("gloo", size): group for size, group in rank_groups.items()},
            **{("shardstep", size): make(size) for size in rank_groups},
            ("test-device", 3): make(3, SHARDSTEP_TEST_DEVICE=1),
            ("two-hosts", 3): make(3, nodes=[0, 0, 1]),
        }
