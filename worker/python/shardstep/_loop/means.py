"""What ``Job.mean()`` returns."""

import weakref

from .. import _core
from .._errors import UsageError


class Mean:
    """A metric over all ranks, which ``job.mean()`` returns.

    In a fixed job it can be formatted or given to ``float()`` once ``step()`` has returned. Before
    that, and in an elastic job or a validation, both raise ``UsageError``: read ``job.means`` or
    ``job.validation`` there.
    """

    def __init__(self, name: str, means: "MeansByStep") -> None:
        self._name = name
        self._means = means
        self._value: float | None = None

    def __float__(self) -> float:
        self._means.resolve()
        if self._value is None:
            raise UsageError(
                f'the mean of "{self._name}" is not known yet: step() makes it, from all slots. In '
                "an elastic job read job.means in after_step=, and after a validation "
                "job.validation."
            )
        return self._value

    def __format__(self, form: str) -> str:
        return format(float(self), form)

    def __str__(self) -> str:
        return format(self)


class MeansByStep:
    """Gives each Mean its value, as late as it can: asking would end a step's overlap."""

    def __init__(self, core: _core.WorkerCore) -> None:
        self._core = core
        self._open: weakref.WeakSet[Mean] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Mean] = weakref.WeakSet()

    def expect(self, name: str) -> Mean:
        mean = Mean(name, self)
        if not self._core.is_elastic and not self._core.is_in_hook:
            self._open.add(mean)
        return mean

    def resolve(self) -> None:
        for mean in self._stepped:
            mean._value = self._core.means().get(mean._name)
        self._stepped.clear()

    def after_step(self) -> None:
        self._stepped, self._open = self._open, self._stepped
