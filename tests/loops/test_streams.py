"""loader() over streams."""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import shardstep
from shardstep import DataError, UsageError
from tests.loops.training import Numbers, batches


def flat(taken):
    return list(itertools.chain.from_iterable(taken))


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(12, [2] * 6), (13, [2, 2, 2, 2, 2, 3]), (16, [2] * 6 + [1, 1, 2]), (3, [1] * 3)],
)
def test_an_epoch_has_every_sample_once_and_in_order(wrap, count, sizes):
    optimizer = wrap()[1]
    taken = batches(optimizer, Numbers(count), 2, epochs=2)
    assert flat(taken) == [*range(count)] * 2
    assert [len(batch) for batch in taken] == sizes * 2
    assert (optimizer.job.epoch, optimizer.job.epoch_ended) == (2, True)


def test_a_loop_over_epochs_takes_one_more_each_time(wrap):
    optimizer, stream = wrap()[1], Numbers(12)
    assert [flat(batches(optimizer, stream, 2, epochs=1)) for _ in range(3)] == [[*range(12)]] * 3
    assert optimizer.job.step == 6


class Stateless(IterableDataset):
    def __iter__(self):
        return iter(range(100))


class StateInIterator(IterableDataset):
    class Cursor(Numbers):
        def __iter__(self):
            return self

        def __next__(self):
            return next(super().__iter__())

    def __iter__(self):
        return self.Cursor(100)


class Lagging(Numbers):
    """Its state is one sample behind."""

    def __iter__(self):
        while self.next < self.count:
            yield self.next
            self.next += 1


class ShuffledByGlobalGenerator(Numbers):
    def __iter__(self):
        order = random.sample(range(self.count), self.count)
        return (order[number] for number in super().__iter__())


def of_hugging_face(shuffled):
    stream = datasets.Dataset.from_dict({"n": range(100)}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=1, buffer_size=16) if shuffled else stream


@dataclasses.dataclass(slots=True)
class Record:
    fields: SimpleNamespace


class LaggingRecords(Lagging):
    def __iter__(self):
        return (Record(SimpleNamespace(n=number)) for number in super().__iter__())


def collate(samples):
    samples = [each.fields.n if isinstance(each, Record) else each for each in samples]
    return torch.tensor([each["n"] if isinstance(each, dict) else each for each in samples])


STREAMS = {
    "torchdata": lambda: Numbers(100),
    "stateless": Stateless,
    "state in the iterator": StateInIterator,
    "datasets": lambda: of_hugging_face(False),
    "datasets, shuffled": lambda: of_hugging_face(True),
    "lagging": lambda: Lagging(100),
    "lagging objects": lambda: LaggingRecords(100),
    "shuffled by the global generator": lambda: ShuffledByGlobalGenerator(100),
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("slots", [3, None], ids=["elastic", "fixed"])
def test_a_resumed_stream_loses_nothing_and_repeats_nothing(wrap, recwarn, kind, slots):
    def run(name, steps=None, **keywords):
        with wrap(slots, name=name, resume="allow")[1] as optimizer:
            size = 12 // (slots or 1)
            return flat(
                batches(optimizer, STREAMS[kind](), size, steps, collate_fn=collate, **keywords)
            )

    whole = run("whole", epochs=2)
    assert sorted(whole[:100]) == sorted(whole[100:]) == [*range(100)]
    assert (whole[:100] != whole[100:]) == ("shuffled" in kind)
    assert run("parts", 3) + run("parts", 9) + run("parts", 13) + run("parts", epochs=2) == whole
    is_read_again = any("read again" in str(each.message) for each in recwarn)
    assert is_read_again == (kind in ("datasets, shuffled", "lagging", "lagging objects"))


def test_loader_workers_do_not_split_a_stream_that_would_split_itself(wrap):
    taken = batches(
        wrap()[1], of_hugging_face(False), 4, epochs=1, collate_fn=collate, num_workers=2
    )
    assert flat(taken) == [*range(100)]


def test_a_stream_is_restored_only_by_a_worker_that_starts(wrap):
    for steps, loads in ((3, 0), (9, 1)):
        with wrap(resume="allow")[1] as optimizer:
            batches(optimizer, stream := Numbers(1000), 2, steps)
        assert stream.loads == loads


def test_a_repeated_slot_gets_samples_that_nothing_has_changed(wrap):
    def double(samples):
        return torch.stack([each.mul_(2) for each in samples])

    optimizer, seen = wrap()[1], []
    loop = optimizer.job.loader(Numbers(12, torch.tensor), 2, 1, collate_fn=double)
    seen.append(next(loop).tolist())
    optimizer.job.join()  # It gives the slot back.
    seen.append(next(loop).tolist())
    loop.close()
    assert seen == [[0, 2], [0, 2]]


def test_a_stream_that_has_changed_is_refused_and_another_is_told_of(wrap, capfd):
    with wrap()[1] as optimizer:
        batches(optimizer, Numbers(100), 2, 3)
    optimizer = wrap(resume="must")[1]
    edited = Numbers(100, lambda number: number if number < 10 else -number)
    with (
        pytest.warns(match="read again"),
        pytest.raises(DataError, match="other samples for step 3"),
    ):
        batches(optimizer, edited, 2, 4)
    optimizer.close()
    optimizer = wrap(resume="must")[1]
    assert flat(batches(optimizer, Numbers(100, float), 2, 4)) == [*range(6)]
    assert "it now takes batches of 2 from the stream" in capfd.readouterr().err


def test_epochs_of_a_data_set_cannot_be_counted_from_a_streams_end(wrap):
    optimizer = wrap()[1]
    batches(optimizer, Numbers(12), 2, epochs=1)
    with pytest.raises(UsageError, match="steps, and not epochs"):
        batches(optimizer, range(12), 2, epochs=2)
    assert sorted(flat(batches(optimizer, range(12), 2, 4))) == [*range(12)]


def take_a_share_by_rank():
    model = torch.nn.Linear(1, 1)
    optimizer = shardstep.DistributedOptimizer(model, torch.optim.SGD(model.parameters()))
    share = Numbers(50, lambda number: 2 * number + shardstep.rank())
    with pytest.raises(shardstep.MismatchError, match=r"the loader is for .* on rank 0 and for"):
        batches(optimizer, share, 2, 3)


def test_ranks_that_have_split_the_stream_themselves_are_refused(pair):
    pair.run(take_a_share_by_rank)


@pytest.mark.parametrize(
    ("dataset", "keywords", "message"),
    [
        (Numbers(2), {}, "has 2 samples in epoch 0, and each of a step's 3 slots"),
        (Numbers(9), {"shuffle": True}, "cannot shuffle a stream"),
        (Numbers(9, lambda _: object()), {}, "of the type object, in which there are no numbers"),
        (iter(range(9)), {}, "can be called again"),
        (DataLoader(range(9)), {}, "Give its .dataset"),
    ],
)
def test_what_cannot_be_streamed_is_named(wrap, dataset, keywords, message):
    with pytest.raises(UsageError, match=message):
        batches(wrap()[1], dataset, 2, 1, **keywords)


def test_a_registered_dataloader_resumes_at_the_batch_after_the_saved_step(wrap):
    def run(fails):
        optimizer = wrap(None, resume="allow", checkpoint_every=1)[1]
        loader, seen = StatefulDataLoader(Numbers(9)), {}
        with pytest.warns(match='"data" gives data'):
            optimizer.job.register_state("data", loader)
        for number in loader:
            seen[optimizer.job.step] = int(number)
            optimizer.step()
            if fails and len(seen) == 4:
                optimizer.__exit__(KeyError, KeyError(), None)
                break
        return seen

    run(fails=True)
    assert run(fails=False) == {step: step for step in range(3, 9)}
