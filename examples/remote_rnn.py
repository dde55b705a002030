"""A model in three processes: two host an RNN each, and the third has the other layers and trains.

    shardstep run --workers 3 -- python examples/remote_rnn.py

Each further worker is one more caller, with data of its own. The task is to add up a sequence.
"""

import argparse

import torch
from torch import Tensor, nn

import shardstep

CELLS = {"gru": nn.GRUCell, "plain": nn.RNNCell}
WIDTH = 32
RATE = 0.01


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(1, WIDTH)
        self.gru = shardstep.RemoteModule("gru")
        self.plain = shardstep.RemoteModule("plain")
        self.read = nn.Linear(2 * WIDTH, 1)

    def forward(self, sequences: Tensor) -> Tensor:
        first = second = None
        for x in self.embed(sequences).unbind(1):
            # Both hosts work at once, here and in the backward pass.
            futures = self.gru.forward_async(x, first), self.plain.forward_async(x, second)
            first, second = (future.wait() for future in futures)
        assert first is not None and second is not None
        sums: Tensor = self.read(torch.cat([first, second], 1))
        return sums


def host(name: str) -> None:
    cell = CELLS[name](WIDTH, WIDTH)
    shardstep.serve(name, cell, torch.optim.Adam(cell.parameters(), RATE))


def train(rank: int, world_size: int, steps: int) -> None:
    model = Adder()
    stock = torch.optim.Adam(model.parameters(), RATE)
    with shardstep.DistributedOptimizer(
        model, stock, rank=rank, world_size=world_size
    ) as optimizer:
        for step in range(optimizer.job.step, steps):
            torch.manual_seed(step * world_size + rank)
            sequences = torch.rand(64, 6, 1) * 2 - 1
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(sequences), sequences.sum(1))
            loss.backward()
            optimizer.step()
            if rank == 0 and (step + 1) % 25 == 0:
                print(f"step {step + 1} loss {loss.item():.4f}")
    print("weight digest:", optimizer.job.digest())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    rank, callers = shardstep.rank(), shardstep.world_size() - len(CELLS)
    if callers < 1:
        parser.error(f"it needs {len(CELLS) + 1} workers or more")
    torch.manual_seed(rank)
    if rank < callers:
        train(rank, callers, args.steps)
    else:
        host(list(CELLS)[rank - callers])


if __name__ == "__main__":
    main()
