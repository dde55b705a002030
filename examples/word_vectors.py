"""Trains skip-gram word vectors Hogwild, and prints some words' nearest neighbours.

shardstep run --servers 1 --workers 2 -- python examples/word_vectors.py

The default text is the licences that every Debian system has. Give it a larger one if you can.
"""

import argparse
import collections
import re
from pathlib import Path

import torch
from torch import Tensor, nn

import shardstep

LICENCES = Path("/usr/share/common-licenses")
MIN_COUNT = 5
WINDOW = 3
NEGATIVES = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="*", help="UTF-8 text files")
    parser.add_argument("--words", nargs="+", default=["free", "source", "warranty", "copy"])
    parser.add_argument("--steps", type=int, default=2000, help="of all workers together")
    parser.add_argument("--batch-size", type=int, default=512, help="pairs of words in a step")
    parser.add_argument("--dim", type=int, default=48)
    parser.add_argument("--lr", type=float, default=0.1)
    return parser.parse_args()


def read_corpus(paths: list[Path]) -> tuple[list[str], Tensor]:
    """The words that are not rare, and the text as their numbers."""
    text = " ".join(path.read_text(encoding="utf-8", errors="replace") for path in paths)
    words = re.findall(r"[^\W\d_]+", text.lower())
    vocabulary = [word for word, n in collections.Counter(words).most_common() if n >= MIN_COUNT]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    return vocabulary, torch.tensor([numbers[word] for word in words if word in numbers])


class Pairs:
    """Draws words, each with one word from near it and some from anywhere."""

    def __init__(self, tokens: Tensor) -> None:
        frequency = tokens.bincount() / len(tokens)
        # Common words say little about their neighbours, so most of their uses are dropped.
        self.tokens = tokens[torch.rand(len(tokens)) < (1e-3 / frequency[tokens]).sqrt()]
        self.noise = frequency**0.75

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        places = torch.randint(len(self.tokens), (count,))
        offsets = torch.randint(1, WINDOW + 1, (count,)) * (2 * torch.randint(2, (count,)) - 1)
        near = self.tokens[(places + offsets) % len(self.tokens)]
        far = self.noise.multinomial(count * NEGATIVES, replacement=True).view(count, NEGATIVES)
        return self.tokens[places], torch.cat([near[:, None], far], dim=1)


class SkipGram(nn.Module):
    def __init__(self, dim: int, lr: float) -> None:
        super().__init__()
        self.words = shardstep.Embedding("words", dim, lr=lr, init_std=1 / dim)
        self.contexts = shardstep.Embedding("contexts", dim, lr=lr, init_std=1 / dim)

    def forward(self, words: Tensor, contexts: Tensor) -> Tensor:
        """The loss of telling each word's first context, which is the real one, from the rest."""
        scores = (self.contexts(contexts) * self.words(words)[:, None]).sum(dim=2)
        signs = torch.tensor([1] + [-1] * NEGATIVES)
        return -nn.functional.logsigmoid(scores * signs).sum(dim=1).mean()


@torch.no_grad()
def print_neighbours(model: SkipGram, vocabulary: list[str], words: list[str]) -> None:
    vectors = nn.functional.normalize(model.words(torch.arange(len(vocabulary))))
    for word in words:
        if word not in vocabulary:
            print(f"{word} is in the text fewer than {MIN_COUNT} times")
            continue
        nearest = (vectors @ vectors[vocabulary.index(word)]).argsort(descending=True)[1:9]
        print(f"{word}:", *(vocabulary[number] for number in nearest))


def main() -> None:
    args = parse_arguments()
    paths = args.text or sorted({path.resolve() for path in LICENCES.glob("*")})
    vocabulary, tokens = read_corpus(paths)
    if len(vocabulary) < 2:
        raise SystemExit(f"The text needs at least two words that are in it {MIN_COUNT} times.")
    model = SkipGram(args.dim, args.lr)

    # Each table has its own optimizer, and there is no other parameter.
    with shardstep.DistributedOptimizer(model, mode="async") as optimizer:
        job = optimizer.job
        torch.manual_seed(job.step * job.world_size + job.rank)
        pairs = Pairs(tokens)
        next_report = 0
        while job.step < args.steps:
            words, contexts = pairs.draw(args.batch_size)
            optimizer.zero_grad()
            optimizer.fetch_rows({model.words: words, model.contexts: contexts})
            loss = model(words, contexts)
            loss.backward()
            optimizer.step()
            if job.rank == 0 and job.step >= next_report:
                print(f"step {job.step}: loss {loss.item():.3f}")
                next_report = job.step + args.steps // 10
        job.join()
        print(f"rank {job.rank} pushes by staleness: {job.staleness}")
        if job.rank == 0:
            print_neighbours(model, vocabulary, args.words)


if __name__ == "__main__":
    main()
