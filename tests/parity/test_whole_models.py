"""Oracles beyond the shared cases: one process on the whole batch, and a real transformer."""

import contextlib

import torch

import shardstep
from tests.parity.backends import Ddp, Shardstep, Unsynchronised, run_case


def train_on_rows(rows_of, distributed):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if distributed:
        optimizer = shardstep.DistributedOptimizer(model, optimizer)
    for step in range(20):
        inputs, targets = torch.randn(12, 5)[rows_of(step)], torch.randn(12, 1)[rows_of(step)]
        optimizer.zero_grad()
        errors = (model(inputs) - targets).square()
        (errors.sum() if distributed else errors.mean()).backward()
        optimizer.step(**({"samples": len(inputs)} if distributed else {}))
    if distributed:
        optimizer.close()
    return model.state_dict()


def train_on_an_unequal_share():
    def share(step):  # Rank 0's is sometimes empty.
        cuts = [0, step % 4, 9][: shardstep.world_size()] + [12]  # noqa: RUF005
        return slice(*cuts[shardstep.rank() :][:2])

    return train_on_rows(share, distributed=True)


def test_samples_with_unequal_batches_equals_one_process_on_the_whole_batch(ranks):
    expected = train_on_rows(lambda _: slice(None), distributed=False)
    for result in ranks.run(train_on_an_unequal_share):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def gpt2(run):
    import transformers

    torch.manual_seed(run.rank)
    config = transformers.GPT2Config(
        vocab_size=211,
        n_positions=32,
        n_embd=48,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = run.start(model, torch.optim.AdamW(model.parameters(), lr=2e-3))
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 5, 30)
    losses = []
    for _step in range(30):
        optimizer.zero_grad()
        for part in range(2):
            tokens = (torch.randint(211, (4, 1)) + 3 * torch.arange(32)) % 211
            with run.no_sync() if part == 0 else contextlib.nullcontext():
                losses.append(run.net(tokens, labels=tokens).loss)
                (losses[-1] / 2).backward()
        run.clip(1.0)
        optimizer.step()
        scheduler.step()
    run.observed["losses"] = torch.stack(losses).detach()


def test_gpt2_with_warm_up_accumulation_and_clipping_follows_ddps_loss(ranks):
    expected, actual, alone = (
        torch.stack([result["losses"] for result in ranks.run(run_case, backend, gpt2)])
        for backend in (Ddp, Shardstep, Unsynchronised)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    assert (alone - expected)[0].abs().max() > 1e-2
    assert expected[0, -1] < expected[0, 0] - 0.3
