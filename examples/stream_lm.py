"""Fine-tunes a language model on the lines of a UTF-8 text file, which is read as a stream, with a
schedule, a moving average, and validation after each epoch. Whatever is killed, no line is lost or
repeated, and it prints the same metrics and digests. Without --slots it is a fixed job.

shardstep run --workers 2 --slots 4 --max-restarts 9 --checkpoint-every 20 -- \\
    python examples/stream_lm.py /usr/share/common-licenses/GPL-3
"""

import argparse
import copy
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import IterableDataset

import shardstep

IGNORED = -100
"""What cross_entropy() takes for no label."""


class Lines(IterableDataset[str]):
    """The lines that have text, from the one numbered `first` on."""

    def __init__(self, path: Path, first: int = 0) -> None:
        self.path, self.first = path, first
        self.offset, self.count = 0, 0

    def __iter__(self) -> Iterator[str]:
        with self.path.open(encoding="utf-8-sig") as file:
            file.seek(self.offset)
            while line := file.readline():
                self.offset = file.tell()
                if text := line.strip():
                    self.count += 1
                    if self.count > self.first:
                        yield text

    def state_dict(self) -> list[int]:
        return [self.offset, self.count]

    def load_state_dict(self, state: list[int]) -> None:
        self.offset, self.count = state


@dataclass
class Tokenize:
    """As collate_fn it runs in the loader workers, and only on this worker's lines."""

    tokenizer: Any
    length: int

    def __call__(self, lines: list[str]) -> Tensor:
        rows = self.tokenizer([line + "\n" for line in lines], add_special_tokens=False).input_ids
        tokens = [torch.tensor(row[: self.length]) for row in rows]
        return nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=IGNORED)


def loss_of(model: nn.Module, tokens: Tensor) -> tuple[Tensor, int]:
    """Summed over the tokens that are predicted, and how many those are."""
    logits, labels = model(tokens.clamp(min=0)).logits[:, :-1], tokens[:, 1:]
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return loss, int((labels != IGNORED).sum())


def load_model(name: str) -> tuple[nn.Module, Any]:
    if name != "tiny":
        model: nn.Module = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model.train(), transformers.AutoTokenizer.from_pretrained(name)
    config = transformers.GPT2Config(
        vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config), transformers.ByT5Tokenizer()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help='"tiny" needs no download')
    parser.add_argument("--held-out", type=int, default=50, help="how many of the first lines")
    parser.add_argument("--length", type=int, default=64, help="the most tokens of a line")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--ema-decay", type=float, default=0.9)
    parser.add_argument("--loader-workers", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    # Equal bits need the same threads and seed on every worker: any may start the job.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    held_out = list(itertools.islice(Lines(args.text), args.held_out))
    model, tokenizer = load_model(args.model)
    tokenize = Tokenize(tokenizer, args.length)
    averaged = copy.deepcopy(model).eval()

    adamw = torch.optim.AdamW(model.parameters(), args.lr)
    with shardstep.DistributedOptimizer(model, adamw, ema_decay=args.ema_decay) as optimizer:
        job = optimizer.job
        # A stream's length is not known, so the schedule does not depend on it.
        scheduler = transformers.get_inverse_sqrt_schedule(optimizer, num_warmup_steps=5)

        def evaluate(tokens: Tensor) -> None:
            averaged.load_state_dict(optimizer.ema_state_dict())
            for name, each in (("loss", model), ("average's loss", averaged)):
                loss, count = loss_of(each, tokens)
                job.mean(loss / count, count, name)

        def log(step: int) -> None:
            print(f"step {step}: loss {job.means['loss']}")
            if job.epoch_ended:
                print(f"epoch {job.epoch}: {job.validation}")

        for tokens in job.loader(
            Lines(args.text, first=args.held_out),
            args.batch_size,
            epochs=args.epochs,
            collate_fn=tokenize,
            num_workers=args.loader_workers,
            scheduler=scheduler,
            validation=shardstep.Validation(
                held_out, args.batch_size, evaluate, collate_fn=tokenize
            ),
            after_step=log,
        ):
            optimizer.zero_grad()
            loss, count = loss_of(model, tokens)
            job.mean(loss / count, count)
            loss.backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step(samples=count)

        average = hashlib.sha256()
        for each in optimizer.ema_state_dict().values():
            average.update(each.numpy().tobytes())
    print("weight digest:", job.digest())
    print("average's digest:", average.hexdigest()[:16])


if __name__ == "__main__":
    main()
