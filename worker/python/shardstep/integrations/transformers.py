"""Hugging Face's Trainer with a DistributedOptimizer in place of DDP."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch import optim

from .._errors import UsageError
from .._optimizer import DistributedOptimizer
from ._wrapping import unwrap
from .accelerate import Accelerator

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """``transformers.Trainer``, which wraps its optimizer for each ``train()``, and not the model.

    For a subclass of Trainer, list this one first: ``class Mine(Trainer, Seq2SeqTrainer)``.

    Args:
        shardstep_options: Keyword arguments for the ``shardstep.DistributedOptimizer``. The other
            arguments are Trainer's. An optimizer in ``optimizers`` that is wrapped already is
            left open, for the script to close.
    """

    accelerator: Accelerator
    optimizer: optim.Optimizer | None

    def __init__(
        self, *args: Any, shardstep_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._shardstep_options = shardstep_options
        super().__init__(*args, **kwargs)
        self._given = self.optimizer if isinstance(self.optimizer, DistributedOptimizer) else None

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # Trainer has no setting for the class of its accelerator.
        self.accelerator.__class__ = Accelerator
        self.accelerator._adapt(self._shardstep_options)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> optim.Optimizer:
        if self._given is not None:  # Trainer may just have loaded a checkpoint's weights.
            self._given.job.push_weights()
        return super().create_optimizer(*args, **kwargs)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self._given is not None and self._given.job.resumed and not resume_from_checkpoint:
            job = self._given.job
            raise UsageError(
                f'job "{job.name}" has resumed with the weights of step {job.step}, and Trainer '
                "would begin at step 0. Pass resume_from_checkpoint, use another job name, or "
                "give Trainer the stock optimizer."
            )
        try:
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        except BaseException as error:
            self._unwrap(error)
            raise
        if self.args.load_best_model_at_end:
            for optimizer in self.accelerator.distributed_optimizers:
                optimizer.job.push_weights()
        self._unwrap()
        return output

    def _unwrap(self, error: BaseException | None = None) -> None:
        if self._given is None:
            for optimizer in self.accelerator.distributed_optimizers:
                self.optimizer = unwrap(optimizer, error)
            self.accelerator._optimizer_refs.clear()
