"""Fine-tunes a pretrained timm model on Fashion-MNIST, with augmentation, a schedule, a moving
average, and validation after each epoch. Whatever is killed, and with any number of workers and of
loader workers, it prints the same metrics and digests. Without --slots it is a fixed job.

shardstep run --workers 2 --slots 4 --max-restarts 9 --checkpoint-every 50 -- \\
    python examples/finetune_timm.py
"""

import argparse
import copy
import hashlib
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from classify_images import read_split
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2

import shardstep


class Images(Dataset[tuple[Tensor, Tensor]]):
    def __init__(
        self, folder: Path, split: str, limit: int | None, transform: Callable[[Tensor], Tensor]
    ) -> None:
        self.images, self.labels = (each[:limit].clone() for each in read_split(folder, split))
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.images[index]), self.labels[index]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--limit", type=int, help="the most images to take of each split")
    parser.add_argument("--pixels", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--ema-decay", type=float, default=0.95)
    parser.add_argument("--loader-workers", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    # Equal bits need the same threads and seed on every worker: any may start the job.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    normalize = v2.Normalize([0.286], [0.353])
    augment = [v2.RandomResizedCrop(args.pixels, scale=(0.8, 1)), v2.RandomHorizontalFlip()]
    training = Images(args.data, "train", args.limit, v2.Compose([*augment, normalize]))
    held_out = Images(
        args.data, "t10k", args.limit, v2.Compose([v2.Resize(args.pixels), normalize])
    )
    model = timm.create_model(args.model, pretrained=args.pretrained, num_classes=10, in_chans=1)
    averaged = copy.deepcopy(model).eval()

    adamw = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    with shardstep.DistributedOptimizer(model, adamw, ema_decay=args.ema_decay) as optimizer:
        job = optimizer.job
        steps = args.epochs * (len(training) // (args.batch_size * job.slot_count))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps + 1)

        def evaluate(batch: tuple[Tensor, Tensor]) -> None:
            images, labels = batch
            averaged.load_state_dict(optimizer.ema_state_dict())
            for name, each in (("accuracy", model), ("average's accuracy", averaged)):
                job.mean((each(images).argmax(1) == labels).double().mean(), len(labels), name)

        def log(step: int) -> None:
            print(f"step {step}: loss {job.means['loss']}")
            if job.epoch_ended:
                print(f"epoch {job.epoch}: {job.validation}")

        for images, labels in job.loader(
            training,
            args.batch_size,
            epochs=args.epochs,
            num_workers=args.loader_workers,
            scheduler=scheduler,
            validation=shardstep.Validation(held_out, 4 * args.batch_size, evaluate),
            after_step=log,
        ):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
            job.mean(loss)
            loss.backward()
            optimizer.step()

        average = b"".join(each.numpy().tobytes() for each in optimizer.ema_state_dict().values())
    print("weight digest:", job.digest())
    print("average's digest:", hashlib.sha256(average).hexdigest()[:16])


if __name__ == "__main__":
    main()
