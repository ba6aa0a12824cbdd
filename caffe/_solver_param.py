"""`solver.param`: a solver's settings, which a script may change between iterations."""

import copy
from typing import Any

from caffec.proto import Message
from caffec.runtime.training.settings import Settings


class SolverParam:
    """Reads and writes like a SolverParameter. Changes wait in a draft, since one field may need another."""

    def __init__(self, settings: Settings) -> None:
        vars(self).update(_settings=settings, _draft=copy.deepcopy(settings.message), _may_differ=False)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._draft, name)
        # A list, a block or a method can change it at any later time.
        vars(self)["_may_differ"] |= not isinstance(value, str | int | float)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if value != getattr(self._draft, name):
            self._settings.check_changeable(name)
        setattr(self._draft, name, value)
        if name == "base_lr":
            # No program depends on it, and schedules set it in every iteration.
            self._settings.message.base_lr = value
        else:
            vars(self)["_may_differ"] = True

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._draft), *self._draft.DESCRIPTOR.fields_by_name})

    def __eq__(self, other: object) -> bool:
        return bool(self._draft == (other._draft if isinstance(other, SolverParam) else other))

    def __repr__(self) -> str:
        return repr(self._draft)

    def __reduce__(self) -> Any:
        """A copy is a plain message, which belongs to no solver."""
        return copy.deepcopy, (self._draft,)

    def _changed(self) -> Message | None:
        return self._draft if self._may_differ and self._draft != self._settings.message else None
