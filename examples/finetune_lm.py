"""Fine-tunes a Hugging Face causal language model on a text file. It needs `transformers`.

shardstep run --servers 1 --workers 2 -- \\
    python examples/finetune_lm.py --model distilbert/distilgpt2 --text README.md
"""

import argparse
import contextlib
from pathlib import Path

import torch
import transformers

import shardstep


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=64, help="tokens in an example")
    parser.add_argument("--batch-size", type=int, default=2, help="examples in a forward pass")
    parser.add_argument("--accumulate", type=int, default=2, help="forward passes in a step")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, help="a folder for the fine-tuned model")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < args.context:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, fewer than --context.")
    windows = tokens.unfold(0, args.context, 1)

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    model.train()
    adamw = torch.optim.AdamW(model.parameters(), lr=args.lr)

    with shardstep.DistributedOptimizer(model, adamw) as optimizer:
        job = optimizer.job
        scheduler = transformers.get_linear_schedule_with_warmup(
            optimizer, num_warmup_steps=args.steps // 10, num_training_steps=args.steps
        )
        job.register_state("scheduler", scheduler)
        while job.step < args.steps:
            # Each rank draws its own examples, and a resumed run those of one that never stopped.
            torch.manual_seed(job.step * job.world_size + job.rank)
            optimizer.zero_grad()
            total = 0.0
            for part in range(args.accumulate):
                batch = windows[torch.randint(len(windows), (args.batch_size,))]
                is_last = part == args.accumulate - 1
                with contextlib.nullcontext() if is_last else optimizer.no_sync():
                    loss = model(batch, labels=batch).loss / args.accumulate
                    loss.backward()
                total += loss.item()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            scheduler.step()
            if job.rank == 0:
                print(f"step {job.step}: loss {total:.3f}, gradient norm {job.grad_norm:.2f}")

    print("weight digest:", job.digest())
    if args.out and job.rank == 0:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
