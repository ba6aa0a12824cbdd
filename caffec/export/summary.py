"""An inspection as text."""

import math
from collections.abc import Sequence

from caffec.diagnostics import printable, quoted, suggest
from caffec.export.inspection import Inspection, LayerFacts
from caffec.ir.net import Layer
from caffec.layers import layer_types
from caffec.proto.origins import layer_advice

_HEADINGS = ("layer", "type", "output", "parameters", "FLOPs", "memory")
_TEXT_COLUMNS = 3
_FLOAT_BYTES = 4


def summary(inspection: Inspection) -> str:
    layers = inspection.layers
    parameters = sum(facts.parameters for facts in layers)
    flops, memory = sum(facts.flops or 0 for facts in layers), sum(map(_memory, layers))
    partial = "" if all(facts.top_shapes is not None for facts in layers) else ", as far as the shapes are known"
    lines = [
        f"Net {quoted(inspection.name)}, phase {inspection.phase}",
        "",
        *_table([_HEADINGS, *map(_row, layers)]),
        "",
        f"{len(layers)} layers{partial}:",
        f"  {parameters:,} parameters ({_scaled(parameters * _FLOAT_BYTES, 'B')})",
        f"  {_scaled(flops, 'FLOP')} for one forward pass, with a multiply-add as two",
        f"  {_scaled(memory, 'B')} of blobs, if all are kept",
    ]
    if inspection.unsupported:
        lines += ["", "Unsupported layers:"]
        for layer in inspection.unsupported:
            nearest = layer_advice(layer.type) or suggest(layer.type, layer_types)
            lines.append(_mention(layer) + (f"; {nearest}" if nearest else ""))
    if inspection.without_weights:
        lines += ["", "Layers without weights:", *map(_mention, inspection.without_weights)]
    for problem in inspection.problems:
        lines += ["", problem.render()]
    return "\n".join(lines)


def _mention(layer: Layer) -> str:
    span = layer.span("type")
    return f"  {quoted(layer.name)} of type {quoted(layer.type)}" + (f" ({span})" if span else "")


def _row(facts: LayerFacts) -> tuple[str, ...]:
    name, kind = printable(facts.layer.name), printable(facts.layer.type)
    if facts.top_shapes is None:
        return name, kind, "?", "?" if facts.has_params else "", "", ""
    shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in facts.top_shapes)
    parameters = f"{facts.parameters:,}" if facts.parameters else "shared" if facts.uses else ""
    memory = _scaled(_memory(facts), "B") if _memory(facts) else ""
    return name, kind, shapes, parameters, _scaled(facts.flops, "") if facts.flops else "", memory


def _memory(facts: LayerFacts) -> int:
    """Of the tops that need storage of their own."""
    layer = facts.layer
    if facts.top_shapes is None or layer_types.get(layer.type).shares_storage(len(layer.bottoms), len(layer.tops)):
        return 0
    tops = zip(layer.tops, facts.top_shapes, strict=False)
    return _FLOAT_BYTES * sum(math.prod(shape) for name, shape in tops if name not in layer.bottoms)


def _scaled(number: int, unit: str) -> str:
    power = min((len(str(number)) - 1) // 3, 5)
    return f"{number / 1000**power:.2f} {' kMGTP'[power]}{unit}" if power else f"{number} {unit}".rstrip()


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if column < _TEXT_COLUMNS else str.rjust for column in range(len(widths))]
    return [
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in rows
    ]
