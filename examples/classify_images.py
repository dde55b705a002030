"""Trains a small CNN on Fashion-MNIST. All but the lines marked "Shardstep" is plain torch.

shardstep run --servers 1 --workers 2 -- python examples/classify_images.py
"""

import argparse
import gzip
import itertools
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardstep


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header_bytes: int) -> Tensor:
        contents = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(contents[header_bytes:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def make_model() -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU())

    return nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    data = TensorDataset(*read_split(args.data, "train"))
    test_images, test_labels = read_split(args.data, "t10k")
    sampler: DistributedSampler[int] = DistributedSampler(
        data,
        shardstep.world_size(),  # Shardstep
        shardstep.rank(),  # Shardstep
    )
    loader = DataLoader(data, batch_size=64, sampler=sampler)

    model = make_model()
    adamw = torch.optim.AdamW(model.parameters())
    optimizer = shardstep.DistributedOptimizer(model, adamw)  # Shardstep
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(loader))
    optimizer.job.register_state("scheduler", scheduler)  # Shardstep

    # A resumed run finds its place in the data from the number of steps that are done.
    for epoch in range(optimizer.job.step // len(loader), args.epochs):  # Shardstep
        sampler.set_epoch(epoch)
        model.train()
        done = optimizer.job.step % len(loader)  # Shardstep
        for images, labels in itertools.islice(loader, done, None):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()

        if optimizer.job.rank == 0:  # Shardstep
            model.eval()
            with torch.no_grad():
                accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
            print(f"epoch {epoch + 1}: test accuracy {accuracy:.4f}")

    optimizer.close()  # Shardstep
    print("weight digest:", optimizer.job.digest())  # Shardstep


if __name__ == "__main__":
    main()
