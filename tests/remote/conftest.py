import itertools

import pytest

import shardstep
from tests.elastic.forks import Forked

_jobs = itertools.count()


class Place:
    """One job's name on some servers. The test's own process may be a caller there too."""

    def __init__(self, host, servers):
        self.host = host
        self.settings = {"servers": servers, "job": f"remote-{next(_jobs)}"}

    def variables(self, **more):
        return {f"SHARDSTEP_{name.upper()}": value for name, value in self.settings.items()} | more

    def start(self, function, *arguments, variables=None, **keywords):
        variables = self.variables(**variables or {})
        return Forked(self.host, function, *arguments, variables=variables, **keywords)

    def module(self, name, **settings):
        remote = shardstep.RemoteModule(name, **self.settings | settings)
        self.host.callback(remote.close)
        return remote

    def optimizer(self, model, stock=None, **settings):
        return shardstep.DistributedOptimizer(model, stock, **self.settings | settings)


@pytest.fixture
def place(host, servers):
    return Place(host, servers)


@pytest.fixture
def own_server(host):
    """A place whose one server the test may harm."""
    server = host.server()
    place = Place(host, server.address)
    place.server = server
    return place
