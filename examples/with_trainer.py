"""Trains a tiny Llama to count, with Hugging Face's Trainer. AdamW runs on the servers.

shardstep run --servers 1 --workers 2 -- python examples/with_trainer.py
"""

import argparse
from typing import Any

import torch
import transformers

from shardstep.integrations.transformers import Trainer  # In place of transformers.Trainer.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="build/with_trainer", help="a folder for checkpoints")
    args = parser.parse_args()

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    rows = [(first + torch.arange(16)) % 50 for first in range(200)]
    examples: Any = [{"input_ids": row, "labels": row} for row in rows]
    settings = transformers.TrainingArguments(
        args.out,
        use_cpu=not torch.cuda.is_available(),
        max_steps=40,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=10,
        disable_tqdm=True,
    )
    model = transformers.LlamaForCausalLM(config)
    trainer = Trainer(model, settings, train_dataset=examples, eval_dataset=examples)
    trainer.train()
    print(f"final loss {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    main()
