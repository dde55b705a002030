"""Trains a DLRM-like click model, whose embedding tables are on the servers, on made-up clicks.

shardstep run --servers 2 --workers 2 -- python examples/recommender.py
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn

import shardstep

DIM = 16
FEATURES = 4
HISTORY = 5


class Batch(NamedTuple):
    features: Tensor
    users: Tensor
    items: Tensor
    histories: Tensor
    clicks: Tensor


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=512)
    return parser.parse_args()


def make_batch(seed: int, size: int) -> Batch:
    """Stands in for a click log. Ids are spread over all of int64, and a few are very common."""
    generator = torch.Generator().manual_seed(seed)
    numbers = (torch.rand(size, 2 + HISTORY, generator=generator) ** 4 * 5000).long()
    traits = (numbers * 2.4).sin()
    features = torch.randn(size, FEATURES, generator=generator)
    odds = 3 * traits[:, 0] * traits[:, 1] + 2 * traits[:, 1] + traits[:, 2:].mean(dim=1)
    clicks = (odds + features[:, 0] / 2).sigmoid().bernoulli(generator=generator)
    ids = (numbers - 2500) * (2**63 // 2501)
    return Batch(features, ids[:, 0], ids[:, 1], ids[:, 2:], clicks)


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = shardstep.Embedding("users", DIM, lr=0.1, init_std=0.05)
        self.items = shardstep.Embedding("items", DIM, lr=0.1, init_std=0.05)
        self.histories = shardstep.EmbeddingBag(
            "histories", DIM, mode="mean", optimizer="rowwise_adagrad", lr=0.02, init_std=0.05
        )
        self.bottom = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.pairs = torch.triu_indices(4, 4, offset=1)
        self.top = nn.Sequential(
            nn.Linear(DIM + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def ids(self, batch: Batch) -> dict[nn.Module, Tensor]:
        return {self.users: batch.users, self.items: batch.items, self.histories: batch.histories}

    def forward(self, batch: Batch) -> Tensor:
        dense = self.bottom(batch.features)
        embedded = [table(ids) for table, ids in self.ids(batch).items()]
        vectors = torch.stack([dense, *embedded], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        scores: Tensor = self.top(torch.cat([dense, products], dim=1))
        return scores.squeeze(1)


def area_under_curve(scores: Tensor, clicks: Tensor) -> float:
    """The chance that a click scores higher than a miss."""
    in_order = clicks[scores.argsort()].double()
    misses = (1 - in_order).cumsum(dim=0)
    return float((misses * in_order).sum() / (misses[-1] * in_order.sum()))


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    model = Recommender()
    adam = torch.optim.Adam(model.parameters(), lr=3e-3)  # For the dense layers only.

    with shardstep.DistributedOptimizer(model, adam) as optimizer:
        job = optimizer.job

        def batch_of(step: int) -> Batch:
            return make_batch(1 + step * job.world_size + job.rank, args.batch_size)

        batch = batch_of(job.step)
        while job.step < args.steps:
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.clicks)
            loss.backward()
            batch = batch_of(job.step + 1)
            optimizer.prefetch_rows(model.ids(batch))  # They come back with the step's weights.
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            if job.rank == 0 and job.step % 50 == 0:
                print(f"step {job.step}: loss {loss.item():.3f}")

        # Tables can be read only while the job is open.
        if job.rank == 0:
            test = make_batch(0, 20_000)
            with torch.no_grad():
                optimizer.fetch_rows(model.ids(test))
                print(f"test AUC {area_under_curve(model(test), test.clicks):.3f}")

    print("weight digest:", job.digest())


if __name__ == "__main__":
    main()
