"""Params as blobs. A script may edit one through a view at any time, so while it holds one, a copy shows the edits."""

import math
import weakref
from collections.abc import Callable
from typing import SupportsIndex

from caffe._live.slots import Views
from caffec.ir.description import ParamUse
from caffec.ir.graph import Kind
from caffec.ir.types import Array, shape_text
from caffec.layers.blob import Blob, same_bits
from caffec.runtime import interrupts
from caffec.runtime.net import Net
from caffec.runtime.variables import Checkpoint, Variable


class ParamBlob(Blob):
    def __init__(self, use: ParamUse, find: Callable[[ParamUse, str], Variable]) -> None:
        """`find` gives the variable behind "data" or "diff"."""
        super().__init__()
        super().reshape(*use.shape)
        self._use = use
        self._find = find

    def reshape(self, *dims: SupportsIndex) -> None:
        shape = tuple(map(int, dims))
        if math.prod(shape) != self.count:
            message = f"has weights of shape {shape_text(self.shape)}, which cannot become {shape_text(shape)}"
            raise self._use.param.owner.problem("weights-do-not-fit", message, help="change the layer in the prototxt")
        super().reshape(*dims)

    def _view(self, name: str) -> Array:
        variable = self._find(self._use, name)
        key = weakref.ref(variable, _loans.pop)
        if key not in _loans:
            _loans[key] = _Loan(variable)
        return _loans[key].take(self.shape)


class _Loan(Views):
    def __init__(self, variable: Variable) -> None:
        super().__init__(variable.read())
        self.renew(variable)

    def renew(self, variable: Variable) -> None:
        # On a GPU, reading brings the script's view up to date.
        self.shadow = variable.read().copy()
        self.renewed_at = variable.changed_at


# Nets share variables, so a view that is taken through one matters to all. Every pass asks whether there are any, and a
# WeakKeyDictionary is slow to tell.
_loans: dict["weakref.ref[Variable]", _Loan] = {}


def _loans_of(net: Net) -> list[tuple[Variable, _Loan]]:
    living = ((reference(), loan) for reference, loan in list(_loans.items()))
    return [(variable, loan) for variable, loan in living if variable and variable in net.weights]


def notice_edits(net: Net) -> None:
    """Make the script's edits to the net's params count."""
    net.calls.push_params()
    for variable, loan in _loans_of(net) if _loans else ():
        is_held = loan.are_held
        if not same_bits(variable.read(), loan.shadow):
            Checkpoint.protect([variable], loan.shadow.reshape(-1).view("uint8"))
            variable.commit()
            loan.renew(variable)
        if not is_held:
            del _loans[weakref.ref(variable)]


def show_changes(net: Net) -> None:
    """Bring the script's views up to date with what the net has done to its params."""
    net.calls.pull_params()
    for variable, loan in _loans_of(net) if _loans else ():
        if loan.renewed_at != variable.changed_at:
            loan.renew(variable)


def holds_gradient(net: Net) -> bool:
    if not _loans:
        return False
    gradients = set(net.weights.of_kind(Kind.GRADIENT).values())
    return any(loan.are_held and variable in gradients for variable, loan in _loans_of(net))


class Using:
    """A block in which the net's params may be read and changed, and which Ctrl-C does not cut short."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self._signals = None if interrupts.are_held() else interrupts.held()

    def __enter__(self) -> None:
        if self._signals:
            self._signals.__enter__()
        try:
            notice_edits(self._net)
        except BaseException:
            if self._signals:
                self._signals.__exit__(None, None, None)
            raise

    def __exit__(self, *_: object) -> None:
        try:
            show_changes(self._net)
        finally:
            if self._signals:
                self._signals.__exit__(None, None, None)
