"""What rows cannot do is an error that names it."""

import pytest
import torch
from torch import nn, optim

import shardstep

IDS = torch.tensor([1, 2])


def refused(phrase, cls=shardstep.UsageError):
    return pytest.raises(cls, match=phrase)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"dim": 0}, '"t" has dim 0'),
        ({"dim": 2**16 + 1}, '"t" has dim 65537'),
        ({"dim": 4.0}, "dim"),
        ({"name": 1000}, "no number of rows"),
        ({"optimizer": "adam"}, '"t" has the optimizer "adam"'),
        ({"mode": "median"}, "median"),
        *(({option: 1}, option) for option in ("max_norm", "padding_idx", "weight_decay")),
    ],
)
def test_a_bad_argument(options, phrase):
    with refused(phrase):
        shardstep.EmbeddingBag(**{"name": "t", "dim": 4} | options)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"lr": torch.nan}, "lr is nan"),
        ({"lr": -1}, 'lr of "t" is -1'),
        ({"betas": (1, 0.9)}, "beta1 is 1"),
        ({"init_std": -1}, "init_std"),
        ({"name": ""}, "name"),
    ],
)
def test_a_bad_value(settings, options, phrase):
    with refused(phrase):
        table = shardstep.Embedding(**{"name": "t", "dim": 4} | options)
        with shardstep.DistributedOptimizer(table, **settings) as optimizer:
            optimizer.step()


@pytest.mark.parametrize(
    ("ids", "phrase"),
    [(IDS.float(), "float32"), (IDS.bool(), "bool"), (IDS.byte(), "uint8"), ([1], "a list")],
)
def test_ids_of_the_wrong_dtype(settings, ids, phrase):
    table = shardstep.Embedding("t", 4)
    with shardstep.DistributedOptimizer(table, **settings) as optimizer:
        for call in (table, lambda ids: optimizer.fetch_rows({table: ids})):
            with refused(f'table "t" are .*{phrase}, and they must be int64'):
                call(ids)
        assert table(IDS).shape == (2, 4)


def test_a_table_outside_its_job(settings):
    table, stranger = shardstep.Embedding("t", 4), shardstep.Embedding("u", 4)
    with refused('"t" lives on the servers'):
        table(IDS)
    with shardstep.DistributedOptimizer(table, **settings) as optimizer:
        with refused('"t" already belongs'):
            shardstep.DistributedOptimizer(table, name="second", **settings)
        with refused('"u"'):
            optimizer.fetch_rows({stranger: IDS})
        with refused("is not a table"):
            optimizer.prefetch_rows({"t": IDS})
        with refused("cannot average sparse"):
            optimizer.average_gradients()
    with refused("shardstep-ckpt export"):
        table(IDS)


def test_two_tables_of_one_name(settings):
    with refused('"t"'):
        tables = nn.ModuleList(shardstep.Embedding("t", 4) for _ in range(2))
        shardstep.DistributedOptimizer(tables, **settings)


def test_parameters_without_an_optimizer(settings):
    with refused("needs an optimizer"):
        shardstep.DistributedOptimizer(nn.Linear(1, 1), **settings)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [({"dim": 5}, r'"t".*\[4\].*\[5\]|"t".*\[5\].*\[4\]'), ({"optimizer": "sgd"}, '"t".*SGD')],
)
def test_a_table_that_does_not_fit_the_checkpoint(settings, options, phrase):
    shardstep.DistributedOptimizer(shardstep.Embedding("t", 4), **settings).close()
    other = shardstep.Embedding(**{"name": "t", "dim": 4} | options)
    with refused(phrase, shardstep.MismatchError):
        shardstep.DistributedOptimizer(other, **settings)


def one_step(model, stock, settings, loss=None):
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        (loss() if loss else model(IDS).sum()).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("cls", "options", "phrase"),
    [
        (optim.SGD, {"momentum": 0.9}, '"weight" .* momentum'),
        (optim.SGD, {"weight_decay": 0.1}, '"weight" .* weight_decay'),
        (optim.Adagrad, {"weight_decay": 0.1}, '"weight" .* weight_decay'),
        (optim.Adam, {}, '"weight".*Adam'),
        (optim.RMSprop, {}, '"weight".*RMSprop'),
    ],
)
def test_an_optimizer_that_rows_cannot_honour(settings, cls, options, phrase):
    model = nn.Embedding(5, 4, sparse=True)
    with refused(phrase):
        one_step(model, cls(model.parameters(), **options), settings)


def test_max_norm(settings):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True, max_norm=1))
    with refused('"0" has the option max_norm'):
        one_step(model, optim.SGD(model.parameters()), settings)


def test_a_dense_gradient_for_sparse_adam(settings):
    model = nn.Embedding(5, 4)
    with refused('"weight" is dense, and SparseAdam'):
        one_step(model, optim.SparseAdam(model.parameters()), settings)


def test_a_dense_gradient_for_a_sparse_embedding(settings):
    model = nn.Embedding(5, 4, sparse=True)
    with refused('"weight".*dense'):
        one_step(model, optim.SGD(model.parameters()), settings, lambda: model.weight.sum())


def test_a_sparse_gradient_for_a_dense_parameter(settings):
    model = nn.Linear(4, 5, bias=False)

    def loss():
        return nn.functional.embedding(IDS, model.weight, sparse=True).sum()

    with refused("sparse"):
        one_step(model, optim.SGD(model.parameters()), settings, loss)


def test_an_edited_sparse_gradient(settings):
    model = nn.Embedding(5, 4, sparse=True)
    with shardstep.DistributedOptimizer(model, optim.SGD(model.parameters()), **settings) as o:
        model(IDS).sum().backward()
        model.weight.grad.mul_(0.5)
        with refused('"weight"'):
            o.step()
