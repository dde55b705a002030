"""What only a table on the servers does."""

import copy
import signal

import pytest
import torch
from torch import nn, optim

import shardstep

IDS = torch.tensor([5, -7, 2**62, 5])


def rows_of(table, ids=IDS):
    with torch.no_grad():
        return table(ids)


def test_a_new_row_depends_on_the_name_the_seed_and_the_id_alone(settings):
    def draw(job, name="a", servers=settings["servers"], **options):
        table = shardstep.Embedding(name, 16, **options)
        with shardstep.DistributedOptimizer(table, name=job, **settings | {"servers": servers}):
            return rows_of(table, torch.arange(-1000, 1000))

    rows = draw("first")
    assert abs(rows.mean()) < 0.03 and abs(rows.std() - 1) < 0.03
    assert len(rows.unique(dim=0)) == len(rows)
    assert torch.equal(draw("one shard", servers=settings["servers"].split(",")[0]), rows)
    assert torch.equal(draw("narrow", init_std=0.25), rows / 4)
    for other in (draw("renamed", name="b"), draw("reseeded", seed=1)):
        assert abs((other * rows).mean()) < 0.03


def test_ids_of_any_shape_and_either_dtype(settings):
    table = shardstep.Embedding("t", 3)
    with shardstep.DistributedOptimizer(table, **settings):
        rows, ids = table(torch.arange(6)), torch.arange(6).view(2, 3).T
        assert torch.equal(table(ids.int()), rows[ids])
        assert torch.equal(table(torch.tensor(4)), rows[4])
        assert table(ids[:0]).shape == (0, 2, 3)
        with torch.inference_mode():
            assert torch.equal(table(ids), rows[ids])
        assert torch.equal(copy.deepcopy(table)(ids), rows[ids])


def test_a_bag_of_maxima_with_a_last_offset(settings):
    options = {"mode": "max", "include_last_offset": True}
    table = shardstep.EmbeddingBag("t", 4, optimizer="sgd", lr=1, **options)
    every = (torch.arange(6), torch.arange(7))
    with shardstep.DistributedOptimizer(table, **settings) as optimizer:
        stock = nn.EmbeddingBag.from_pretrained(table(*every).detach(), freeze=False, **options)
        for bag in (table, stock):
            bag(torch.tensor([0, 1, 1, 4, 5]), torch.tensor([0, 3, 5])).square().sum().backward()
        optimizer.step()
        expected = stock.weight - stock.weight.grad
        torch.testing.assert_close(table(*every), expected, rtol=0, atol=1e-5)


def test_each_table_has_its_own_optimizer_and_its_rate_may_change(settings):
    plain = shardstep.Embedding("plain", 4, optimizer="sgd", lr=0.5)
    rowwise = shardstep.Embedding("rowwise", 4, optimizer="rowwise_adagrad", lr=0.1)
    ids, gradient = IDS[:3], torch.arange(12.0).view(3, 4)
    with shardstep.DistributedOptimizer(nn.ModuleList([plain, rowwise]), **settings) as optimizer:
        expected = [rows_of(plain, ids), rows_of(rowwise, ids)]
        for count in (1, 2, 3):
            ((plain(ids) + rowwise(ids)) * gradient).sum().backward()
            optimizer.step()
            expected[0] -= plain.lr * gradient
            expected[1] -= 0.1 * gradient / (count * gradient.square().mean(1, keepdim=True)).sqrt()
            plain.lr /= 2
        actual = [rows_of(plain, ids), rows_of(rowwise, ids)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("through", ["optimizer", "model"])
@pytest.mark.parametrize("has_head", [True, False], ids=["with parameters", "tables alone"])
def test_zero_grad_drops_a_tables_gradient(settings, through, has_head):
    table = shardstep.Embedding("t", 2, optimizer="sgd", lr=1, init_std=0)
    model = nn.Sequential(table, nn.PReLU(init=1) if has_head else nn.Identity())
    stock = optim.SGD(model.parameters()) if has_head else None
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        model(torch.tensor([1])).sum().backward()
        (model if through == "model" else optimizer).zero_grad()
        model(torch.tensor([2])).sum().backward()
        optimizer.step()
        assert rows_of(table, torch.tensor([1, 2])).tolist() == [[0, 0], [-1, -1]]


def test_a_table_can_be_frozen_through_its_model(settings):
    table = shardstep.Embedding("t", 2, optimizer="sgd", lr=1, init_std=0)
    model = nn.Sequential(table)
    with shardstep.DistributedOptimizer(model, **settings) as optimizer:
        for frozen, expected in ((True, [0, 0]), (False, [-1, -1])):
            model.requires_grad_(not frozen)
            (model(torch.tensor([1])) * torch.ones(2, requires_grad=True)).sum().backward()
            optimizer.step()
            assert rows_of(table, torch.tensor([1])).tolist() == [expected]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_row_that_is_not_finite_skips_the_whole_step(settings, mode):
    model = nn.Sequential(shardstep.Embedding("t", 2), nn.Linear(2, 1))
    stock = optim.SGD(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, mode=mode, **settings) as optimizer:
        before = rows_of(model)
        (model(IDS).sum() + model[0](IDS[:1]).sum() * torch.nan).backward()
        optimizer.step()
        assert optimizer.job.skipped
        assert torch.equal(rows_of(model), before)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("ahead", [False, True], ids=["fetch_rows", "prefetch_rows"])
def test_fetched_rows_need_no_server(host, mode, ahead):
    server = host.server()
    tables = nn.ModuleList(
        shardstep.Embedding(name, 2, optimizer="sgd", lr=1, init_std=0) for name in "ab"
    )
    settings = {"servers": server.address, "mode": mode, "timeout": 5}
    with shardstep.DistributedOptimizer(tables, **settings) as optimizer:
        wanted = dict.fromkeys(tables, IDS)
        optimizer.fetch_rows(wanted)  # The step makes these out of date.
        sum(table(IDS).sum() for table in tables).backward()
        if ahead:
            optimizer.prefetch_rows(wanted)
        optimizer.step()
        if not ahead:
            optimizer.fetch_rows(wanted)
        server.signal(signal.SIGSTOP)
        try:
            assert [rows_of(table)[:, 0].tolist() for table in tables] == [[-2, -1, -1, -2]] * 2
        finally:
            server.signal(signal.SIGCONT)


def test_a_prefetch_may_follow_a_step_whose_weights_are_already_on_their_way(settings):
    model = nn.ParameterDict({"dense": torch.zeros(32 << 20)})
    model.table = table = shardstep.Embedding("table", 2, optimizer="sgd", lr=1, init_std=0)
    stock = optim.SGD(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, shared_memory=0, **settings) as optimizer:
        for _ in range(10):
            optimizer.zero_grad()
            (table(IDS).sum() + model["dense"].sum()).backward()
            optimizer.prefetch_rows({table: IDS})
            optimizer.step()
        assert rows_of(table)[:, 0].tolist() == [-20, -10, -10, -20]
