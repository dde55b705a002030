import functools
import uuid

import pytest

from tests.frameworks.launcher import Launcher
from tests.frameworks.ways import GLOO


@pytest.fixture(scope="session")
def launcher(servers):
    launcher = Launcher(servers)
    yield launcher
    launcher.close()


@pytest.fixture
def launch(launcher):
    """The launches of one test have the same job name, as the runs of one script do."""
    job = uuid.uuid4().hex
    return lambda size, *call, **keywords: launcher.run(size, job, *call, **keywords)


@pytest.fixture(scope="session")
def on_gloo(launcher, tmp_path_factory):
    """What a script gives under the framework's own DDP."""

    @functools.cache
    def run(size, name, **keywords):
        return launcher.run(size, "unused", name, GLOO, tmp_path_factory.mktemp("gloo"), **keywords)

    return run
