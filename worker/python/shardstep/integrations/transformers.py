"""Hugging Face's Trainer with a DistributedOptimizer in place of DDP, or with local steps."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch import optim

from .._errors import UsageError
from .._job import Job
from .._optimizer import DistributedOptimizer
from ._local_steps import Synchronizer
from ._wrapping import unwrap
from .accelerate import Accelerator

__all__ = ["LocalSteps", "Trainer"]


class LocalSteps(transformers.TrainerCallback):
    """A callback that makes a stock ``transformers.Trainer`` one worker of a local job.

    All the ranks of that Trainer train together under DDP, and count as one worker (an island). It
    starts from the job's weights, if there are any, and its schedule and its end follow the job's
    step. Give each worker data of its own, or another ``seed``.

    Args:
        local_steps: The steps between two synchronisations of a weight.
        **options: Other keyword arguments of ``shardstep.DistributedOptimizer``.
    """

    def __init__(self, local_steps: int | None = None, **options: Any) -> None:
        self._options = {"local_steps": local_steps, **options}
        self._synchronizer: Synchronizer | None = None
        self.job: Job | None = None
        """The job, or None until training begins."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._synchronizer = None  # Leaves the job, if an error has ended the last train().
        self.job = None
        self._synchronizer = Synchronizer(kwargs["model"], self._options)
        self.job = self._synchronizer.job
        self._synchronizer.catch_up(state.global_step, [kwargs["lr_scheduler"]])

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._synchronizer is not None and self._synchronizer.job.step < state.max_steps:
            self._synchronizer.step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._synchronizer is None:
            return
        self._synchronizer.catch_up(state.global_step, [kwargs["lr_scheduler"]])
        # Trainer evaluates and saves once more after its last step, and that is to be the job's.
        if control.should_training_stop or self._synchronizer.job.step >= state.max_steps:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"
            self.on_train_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._synchronizer is not None:
            self._synchronizer.close()
        self._synchronizer = None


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
