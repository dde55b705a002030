"""Scripts for Hugging Face's Trainer."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import shardstep
from shardstep.integrations import transformers as adapter

MAX_NORM = 1.0


def make_model(lora=False):
    """Llama has no biases, whose gradients can be pure rounding noise that Adam would amplify."""
    torch.manual_seed(shardstep.rank())
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=31, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if not lora:
        return model
    settings = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, settings)


def make_examples(count):
    """Of unequal numbers of labels, so that Trainer weighs the ranks' losses."""
    rows = [(first + 3 * torch.arange(12)) % 31 for first in range(count)]
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < number % 5, -100)}
        for number, row in enumerate(rows)
    ]


def make_trainer(cls, folder, model, keywords, **changes):
    settings = {
        "max_steps": 10,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 5e-3,
        "weight_decay": 0.01,
        "warmup_steps": 2,
        "max_grad_norm": MAX_NORM,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
    }
    arguments = transformers.Seq2SeqTrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, report_to=[], **settings | changes
    )
    data = {"train_dataset": make_examples(60), "eval_dataset": make_examples(11)}
    return cls(model, arguments, **data, **keywords)


def results_of(trainer):
    history = trainer.state.log_history
    logged = {
        key: torch.tensor([entry[key] for entry in history if key in entry])
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss")
    }
    return logged | {"weights": trainer.model.state_dict()}


def train(way, folder, lora=False, resume=None, runs=1, **changes):
    dist.init_process_group(way.backend)
    cls = adapter.Trainer if way.step_on else transformers.Trainer
    trainer = make_trainer(cls, folder, make_model(lora), way.keywords, **changes)
    for _ in range(runs):
        trainer.train(resume_from_checkpoint=resume)
    return results_of(trainer)


def train_with_own_optimizer(way, folder, resume=None):
    """With an optimizer that the script wraps, and a subclass of Trainer."""

    class Trainer(adapter.Trainer, transformers.Seq2SeqTrainer):
        pass

    dist.init_process_group(way.backend)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    if way.step_on:
        optimizer = shardstep.DistributedOptimizer(model, optimizer, step_on=way.step_on)
    cls = Trainer if way.step_on else transformers.Seq2SeqTrainer
    trainer = make_trainer(cls, folder, model, {"optimizers": (optimizer, None)})
    if way.step_on and optimizer.job.resumed:
        with pytest.raises(shardstep.UsageError, match=r"step 10.*resume_from_checkpoint"):
            trainer.train()
    trainer.train(resume_from_checkpoint=resume)
    if way.step_on:
        optimizer.close()
    return results_of(trainer)


def train_without_the_adapter(folder):
    model = make_model()
    optimizer = shardstep.DistributedOptimizer(model, torch.optim.Adam(model.parameters()))
    trainer = make_trainer(transformers.Trainer, folder, model, {"optimizers": (optimizer, None)})
    with pytest.raises(shardstep.UsageError) as raised:
        trainer.train()
    return str(raised.value)


def fine_tune(way, folder, name, text):
    dist.init_process_group(way.backend)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text))
    rows = tokens.unfold(0, 32, 32)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        max_steps=24,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    examples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    return results_of(trainer)["loss"]
