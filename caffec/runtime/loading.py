"""Moves weights by layer name: from files into a net, from a net into a file, and from one net to another."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from caffec.diagnostics import Diagnostic, printable, quoted, suggest, warn
from caffec.formats.blobs import StoredBlob
from caffec.formats.files import FilePath
from caffec.formats.mapping import mapped_file_of
from caffec.formats.weights import LayerWeights, StoredLayer, WeightsFile, read_weights, write_weights
from caffec.ir.description import NetInfo, Param, ParamUse
from caffec.ir.net import Layer
from caffec.ir.types import Array, shape_text
from caffec.layers import layer_types
from caffec.log import logger
from caffec.proto import Message
from caffec.runtime.net import Net

_NAMES_SHOWN = 12


def read_weight_files(paths: FilePath | Iterable[FilePath] | None) -> list[WeightsFile]:
    """A string may list several files between commas, as `-weights` does."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())
    names = []
    for path in (os.fspath(each) for each in given):
        names += [path] if os.path.exists(path) else [part.strip() for part in path.split(",") if part.strip()]
    return [WeightsFile(name, read_weights(name)) for name in names]


def load_weights(net: Net, path: FilePath, complete: bool = False) -> None:
    """Layers that the file lacks keep their weights, with a warning; if `complete`, they are an error."""
    assign_weights(net, [WeightsFile(os.fspath(path), read_weights(path))], complete)


def assign_weights(net: Net, files: Sequence[WeightsFile], complete: bool = False) -> None:
    """Later files win. The net is changed only if every file fits."""
    for param, array in check_weights(net.info, files, complete).items():
        net.weights.assign(param, array)


def check_weights(info: NetInfo, files: Sequence[WeightsFile], complete: bool = False) -> dict[Param, Array]:
    """What the files hold for each param, after saying what they lack."""
    arrays: dict[Param, Array] = {}
    names = {layer.name for layer in info.net.layers}
    fixed = {use.param for uses in info.uses if has_fixed_weights(uses) for use in uses}
    needed = [param for param in info.params if param not in fixed]
    for file in files:
        found = match_weights(info, file)
        if needed and not found:
            raise _nothing_matches(info, file)
        arrays.update(found)
        for stored in file.layers:
            if stored.name not in names:
                logger.info("Ignoring source layer %s", printable(stored.name))
    unfilled = list(dict.fromkeys(param.owner for param in needed if param not in arrays))
    if files and unfilled:
        problem = _unfilled(unfilled, files)
        if complete:
            raise problem
        warn(problem)
    return arrays


def has_fixed_weights(uses: Sequence[ParamUse]) -> bool:
    """Whether a layer's fillers say all that there is to its weights, so that no file need hold them.

    The bilinear filler does, unless the layer is told to learn. A constant does only in a frozen layer, and not 0,
    which is what any unfilled layer has. A bias may be either, 0 included.
    """
    params = [use.param for use in uses]
    fillers = [each.filler for each in params if not isinstance(each.filler, int | float)]
    if not params or len(fillers) < len(params) or any(each.multipliers.get("lr_mult") for each in params):
        return False
    weights, *biases = fillers
    is_frozen_constant = weights.type == "constant" and weights.value != 0 and params[0].lr_mult == 0
    return (weights.type == "bilinear" or is_frozen_constant) and all(each.type == "constant" for each in biases)


def adapt_weights(layer: Layer, uses: Sequence[ParamUse], arrays: Sequence[Array]) -> Sequence[Array]:
    """Stored arrays, which may be a fork's, as the layer has them here."""
    adapt = layer_types.get(layer.type).adapt_weights
    return adapt(layer, arrays, [use.shape for use in uses]) if adapt else arrays


def match_weights(info: NetInfo, file: WeightsFile) -> dict[Param, Array]:
    by_name = _layers_with_params(info)
    arrays: dict[Param, Array] = {}
    for name, indices in by_name.items():
        if len(indices) > 1:
            message = "shares its name with an earlier layer; weights go to them in the order of the file"
            warn(info.net.layers[indices[1]].problem("duplicate-layer-name", message, help=f"rename {quoted(name)}"))
    with_blobs = {stored.name for stored in file.layers if stored.blobs}
    for stored in file.layers:
        # A layer without weights, such as a ReLU, often has its neighbour's name. HDF5 has groups that only nest.
        if not by_name.get(stored.name) or (not stored.blobs and (stored.name in with_blobs or stored.owned_only)):
            continue
        index = by_name[stored.name].popleft()
        arrays.update(_match_layer(info.net.layers[index], info.uses[index], stored, file.name))
    return arrays


def _layers_with_params(info: NetInfo) -> dict[str, deque[int]]:
    by_name: dict[str, deque[int]] = defaultdict(deque)
    for index, layer in enumerate(info.net.layers):
        if info.uses[index]:
            by_name[layer.name].append(index)
    return by_name


def _match_layer(layer: Layer, uses: list[ParamUse], stored: StoredLayer, file: str) -> Iterator[tuple[Param, Array]]:
    advice = "to train this layer afresh, rename it"
    blobs: Sequence[StoredBlob | None] = stored.blobs
    present = [blob for blob in blobs if blob]
    for mapped in filter(None, (mapped_file_of(blob.array) for blob in present)):
        mapped.check_unchanged()
    if len(present) == len(blobs):
        arrays = adapt_weights(layer, uses, [blob.array for blob in present])
        blobs = [blob if new is blob.array else StoredBlob(new) for blob, new in zip(present, arrays, strict=True)]
    if len(stored.blobs) > len(uses) or (len(stored.blobs) < len(uses) and not stored.owned_only):
        message = f"has {len(uses)} blobs of weights, but {quoted(file)} holds {len(stored.blobs)} for it"
        raise layer.problem("weights-mismatch", message, help=advice)
    for position, (use, blob) in enumerate(zip(uses, blobs, strict=False)):
        if blob is None:
            continue
        # Caffe stores a scalar in HDF5 with one axis.
        if not blob.fits(use.shape) and not (stored.owned_only and blob.array.shape == (1,) and not use.shape):
            shapes = f"{shape_text(use.shape)}, but {quoted(file)} holds {shape_text(blob.array.shape)}"
            raise layer.problem("weights-mismatch", f"needs blob {position} of shape {shapes}", help=advice)
        yield use.param, blob.array


def _listing(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(quoted, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _nothing_matches(info: NetInfo, file: WeightsFile) -> Diagnostic:
    held = [layer.name for layer in file.layers if layer.blobs]
    return Diagnostic(
        "no-weights-match",
        f"{quoted(file.name)} holds weights for no layer of the net",
        notes=[f"it holds: {_listing(held) or 'nothing'}", f"the net has: {_listing(list(_layers_with_params(info)))}"],
        help="weights load by layer name; check that the file belongs to this net",
    )


def _unfilled(layers: list[Layer], files: Sequence[WeightsFile]) -> Diagnostic:
    held = {stored.name for file in files for stored in file.layers if stored.blobs}
    return Diagnostic(
        "unfilled-layers",
        f"{_listing([file.name for file in files])} has no weights for {_listing([layer.name for layer in layers])}",
        layers[0].span("name"),
        notes=["a layer without stored weights keeps its initial ones"],
        help=suggest(layers[0].name, held - {layers[0].name}) or "was a layer renamed, or the file cut short?",
    )


def save_weights(net: Net, path: FilePath, hdf5: bool = False, diffs: bool = False) -> None:
    """Write a caffemodel: every layer of the net as it runs, with its weights and, if `diffs`, their gradients."""
    layers = []
    for layer, uses in zip(net.graph.layers, net.info.uses, strict=True):
        arrays = [net.weights.data(use.param).read().reshape(use.shape) for use in uses]
        gradients = [net.weights.gradient(use.param).read().reshape(use.shape) for use in uses] if diffs else None
        layers.append(LayerWeights(_as_run(layer), arrays, gradients, [use.owned for use in uses]))
    write_weights(path, net.graph.name, layers, hdf5)


def _as_run(layer: Layer) -> Message:
    message = type(layer.message)()
    message.CopyFrom(layer.message)
    message.bottom[:] = layer.bottoms
    message.phase = layer.phase
    if layer.message.top and (message.loss_weight or any(layer.loss_weights)):
        message.loss_weight[:] = layer.loss_weights[: len(message.top)]
    return message


def pair_params(target: NetInfo, source: NetInfo) -> dict[Param, Param]:
    """For each param of `target`, the one in the layer of `source` that has the same name."""
    by_name = _layers_with_params(source)
    pairs: dict[Param, Param] = {}
    for layer, uses in zip(target.net.layers, target.uses, strict=True):
        if not uses or not by_name.get(layer.name):
            continue
        theirs = source.uses[by_name[layer.name].popleft()]
        if [use.shape for use in uses] != [use.shape for use in theirs]:
            own, other = (" and ".join(shape_text(use.shape) for use in each) for each in (uses, theirs))
            message = f"has weights of shape {own}, so it cannot share those of the other net, of shape {other}"
            raise layer.problem("weights-mismatch", message, help="give both nets inputs of one size")
        pairs.update((use.param, other.param) for use, other in zip(uses, theirs, strict=True))
    return pairs


def share_weights(target: Net, source: Net) -> None:
    """From now on, `target` uses the very weights of the layers of `source` that have its layers' names."""
    for param, other in pair_params(target.info, source.info).items():
        target.weights.adopt(param, source.weights.data(other))


def load_initial_weights(train_net: Net, test_nets: Sequence[Net], files: Sequence[WeightsFile]) -> None:
    """Warns of each layer of a test net that neither a file nor the train net gives weights to."""
    for file in files:
        logger.info("Finetuning from %s", file.name)
    if files:
        assign_weights(train_net, files)
    for net in test_nets:
        filled = set(pair_params(net.info, train_net.info))
        for file in files:
            for param, array in match_weights(net.info, file).items():
                net.weights.assign(param, array)
                filled.add(param)
        for layer in dict.fromkeys(param.owner for param in net.info.params if param not in filled):
            message = "has weights but is not in the train net, so it is tested with its initial ones"
            warn(layer.problem("untrained-layer", message, help="give it the name that it has in the train net"))
