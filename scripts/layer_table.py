"""Write docs/layers.md from the layer registry."""

from pathlib import Path

from caffec import proto
from caffec.backends import backends
from caffec.ir.net import Layer
from caffec.ir.options import Options
from caffec.layers import LayerType, layer_types
from caffec.layers.base import Count

PAGE = Path(__file__).resolve().parents[1] / "docs" / "layers.md"

INTRODUCTION = """\
# Layers and engines

`scripts/layer_table.py` writes this page from the layer registry. To add a type, see [extending](extending.md).

The last two columns give the engine that a layer gets by default on each backend.

| Engine | What runs |
|---|---|
| `native` | Kernels generated for this CPU. An op that has none runs on `reference` |
| `reference` | NumPy. It runs every op, and the whole net under `-O0` |
| `cudnn` | cuDNN. A convolution that is dilated or says `engine: CAFFE` gets `caffe` |
| `caffe` | Generated CUDA kernels and cuBLAS |
| `host` | Python on the CPU, between compiled parts of the net |

## Winograd's algorithm

It convolves by square filters of 3, 5 or 7 taps with fewer products, but spreads a pixel's rounding error, NaN or no-
data value over a tile of its neighbours. So it is only for learned filters on inner activations, and so are cuDNN's FFT
algorithms. In these cases a convolution and both its gradients are computed directly:

| Case | Meaning |
|---|---|
| A hand-set filter | Its `weight_filler` is `constant` or `bilinear`. With no filler written, it counts as learned |
| A raw input | The net's input reaches it with no learned convolution, InnerProduct or Embed on the way |
| `engine: CAFFE` | In its `convolution_param`, on any backend |
| `enableWinograd(False)` | On a net of `caffec.dnn` |
"""
SECTIONS = {False: "## BVLC Caffe", True: "## Forks\n\n[Layers from forks](forks.md) says what each one means."}
HEADER = "| Type | Bottoms | Tops | Settings | CPU | CUDA |\n|---|---|---|---|---|---|"


def home(layer_type: LayerType) -> str:
    return (layer_type.expand or layer_type.host or LayerType).__module__


def count_text(count: Count) -> str:
    if isinstance(count, int):
        return str(count)
    return f"{count[0]} or more" if count[1] is None else f"{count[0]} to {count[1]}"


def row(layer_type: LayerType) -> str:
    layer = Layer.of(proto.new("LayerParameter", type=layer_type.name))
    tables = [backends.get(name).kernels(Options(name)) for name in ("cpu", "cuda")]
    engines = [f"`{table.choose_engine(layer) if layer_type.expand else 'host'}`" for table in tables]
    blocks = ", ".join(f"`{block}`" for block in layer_type.blocks)
    cells = [layer_type.name, count_text(layer_type.bottoms), count_text(layer_type.tops), blocks, *engines]
    return f"| {' | '.join(cells)} |"


def page() -> str:
    built_in = [each for each in map(layer_types.get, layer_types) if home(each).startswith("caffec.")]
    parts = [INTRODUCTION]
    for from_fork, title in SECTIONS.items():
        rows = [row(each) for each in built_in if layer_types.is_replaceable(each.name) == from_fork]
        parts.append("\n".join([title, "", HEADER, *rows, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
