"""The SSD fork's functions that add backbones, detection heads and a data layer to a `NetSpec`.

Layers get the fork's names, on which its published weights depend. Scripts import everything from here, and count on
getting `os`, `caffe`, `caffe_pb2`, `L` and `P` with it.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import caffe
from caffe.net_spec import NetSpec
from caffe.net_spec import layers as L
from caffe.net_spec import params as P
from caffe.proto import caffe_pb2

# Those scripts were written for Python 2.
xrange = range


def check_if_exist(path: str) -> bool:
    return os.path.exists(path)


def make_if_not_exist(path: str) -> None:
    os.makedirs(path, exist_ok=True)


def UnpackVariable(var: Any, num: int) -> list[Any]:
    """A list of `num` values, from as many or from one."""
    values = _listed(var)
    if len(values) not in (1, num):
        raise ValueError(f"expected 1 or {num} values, but got {values}")
    return values * (num // len(values))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _rates(*multipliers: tuple[float, float]) -> list[dict[str, float]]:
    return [{"lr_mult": rate, "decay_mult": decay} for rate, decay in multipliers]


def _constant(value: float) -> dict[str, Any]:
    return {"type": "constant", "value": value}


def _with_bias(lr_mult: float = 1) -> dict[str, Any]:
    rates = _rates((lr_mult, 1), (2 * lr_mult, 0))
    return {"param": rates, "weight_filler": {"type": "xavier"}, "bias_filler": _constant(0)}


def CreateAnnotatedDataLayer(
    source: str,
    batch_size: int = 32,
    backend: int = P.Data.LMDB,
    output_label: bool = True,
    train: bool = True,
    label_map_file: str = "",
    anno_type: int | None = None,
    transform_param: Mapping[str, Any] = {},
    batch_sampler: Sequence[Mapping[str, Any]] = ({},),
) -> Any:
    annotations = {"label_map_file": label_map_file, "batch_sampler": batch_sampler}
    return L.AnnotatedData(
        name="data",
        ntop=2 if output_label else 1,
        include={"phase": caffe.TRAIN if train else caffe.TEST},
        transform_param=transform_param,
        data_param={"source": source, "batch_size": batch_size, "backend": backend},
        annotated_data_param=annotations if anno_type is None else annotations | {"anno_type": anno_type},
    )


def ConvBNLayer(
    net: NetSpec,
    from_layer: str,
    out_layer: str,
    use_bn: bool,
    use_relu: bool,
    num_output: int,
    kernel_size: Any,
    pad: Any,
    stride: Any,
    dilation: int = 1,
    use_scale: bool = True,
    lr_mult: float = 1,
    conv_prefix: str = "",
    conv_postfix: str = "",
    bn_prefix: str = "",
    bn_postfix: str = "_bn",
    scale_prefix: str = "",
    scale_postfix: str = "_scale",
    bias_prefix: str = "",
    bias_postfix: str = "_bias",
    **bn_params: Any,
) -> None:
    """A convolution; then, in place, BatchNorm with a Scale or a Bias, and ReLU. A size may be [height, width]."""
    kernels, pads, strides = (UnpackVariable(each, 2) for each in (kernel_size, pad, stride))
    settings: dict[str, Any] = {"kernel_size": kernels[0], "pad": pads[0], "stride": strides[0]}
    if any(height != width for height, width in (kernels, pads, strides)):
        pairs = {"kernel": kernels, "pad": pads, "stride": strides}
        settings = {f"{name}_{axis}": size for name in pairs for axis, size in zip("hw", pairs[name], strict=True)}
    if dilation > 1:
        settings["dilation"] = dilation
    if use_bn:
        settings.update(param=_rates((lr_mult, 1)), weight_filler={"type": "gaussian", "std": 0.01}, bias_term=False)
    else:
        settings.update(_with_bias(lr_mult))
    name = f"{conv_prefix}{out_layer}{conv_postfix}"
    top = net[name] = L.Convolution(net[from_layer], num_output=num_output, **settings)

    if use_bn:
        statistics = {"moving_average_fraction": bn_params.get("moving_average_fraction", 0.999)}
        if bn_params.get("use_global_stats"):
            statistics, lr_mult = {"use_global_stats": True}, 0
        normalized = net[f"{bn_prefix}{out_layer}{bn_postfix}"] = L.BatchNorm(
            top, in_place=True, param=_rates((0, 0)) * 3, eps=bn_params.get("eps", 0.001), **statistics
        )
        rate = _rates((lr_mult, 0))
        if use_scale:
            net[f"{scale_prefix}{out_layer}{scale_postfix}"] = L.Scale(
                normalized, in_place=True, param=rate * 2, bias_term=True, filler=_constant(1), bias_filler=_constant(0)
            )
        else:
            bias = L.Bias(normalized, in_place=True, param=rate, filler=_constant(0))
            net[f"{bias_prefix}{out_layer}{bias_postfix}"] = bias
    if use_relu:
        net[f"{name}_relu"] = L.ReLU(top, in_place=True)


class _Chain:
    """Adds layers to a net, each reading the one before."""

    def __init__(self, net: NetSpec, start: str) -> None:
        self.net = net
        self.top = net[start]

    def add(self, name: str, kind: str, **settings: Any) -> None:
        self.top = self.net[name] = getattr(L, kind)(self.top, **settings)

    def convolve(self, name: str, outputs: int, kernel: int, **window: int) -> None:
        self.add(name, "Convolution", num_output=outputs, kernel_size=kernel, **window, **_with_bias())

    def pool(self, name: str, kernel: int, stride: int, **pad: int) -> None:
        self.add(name, "Pooling", pool=P.Pooling.MAX, kernel_size=kernel, stride=stride, **pad)

    def rectify(self, suffix: object) -> None:
        self.add(f"relu{suffix}", "ReLU", in_place=True)

    def classifier(self, fully_conv: bool, reduced: bool, dropout: bool, kernel: int, **window: int) -> None:
        """fc6 and fc7. The window is that of fc6 as a convolution."""
        for number, size, settings in ((6, kernel, window), (7, 1, {})):
            if fully_conv:
                self.convolve(f"fc{number}", 1024 if reduced else 4096, size, **settings)
            else:
                self.add(f"fc{number}", "InnerProduct", num_output=4096)
            self.rectify(number)
            if dropout:
                self.net[f"drop{number}"] = L.Dropout(self.top, dropout_ratio=0.5, in_place=True)


def _freeze(net: NetSpec, names: Iterable[str]) -> None:
    for name in names:
        if name in net.tops:
            net[name].fn.params.update(_with_bias(), param=_rates((0, 0), (0, 0)))


def ZFNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    dropout: bool = True,
    need_fc8: bool = False,
    freeze_layers: Iterable[str] = (),
) -> NetSpec:
    chain = _Chain(net, from_layer)
    for number, outputs, kernel in ((1, 96, 7), (2, 256, 5)):
        chain.convolve(f"conv{number}", outputs, kernel, pad=kernel // 2, stride=2)
        chain.rectify(number)
        within = {"norm_region": P.LRN.WITHIN_CHANNEL, "engine": P.LRN.CAFFE}
        chain.add(f"norm{number}", "LRN", local_size=3, alpha=0.00005, beta=0.75, **within)
        chain.pool(f"pool{number}", 3, 2, pad=1)
    for number, outputs in ((3, 384), (4, 384), (5, 256)):
        chain.convolve(f"conv{number}", outputs, 3, pad=1)
        chain.rectify(number)
    if need_fc:
        chain.pool("pool5", 3, 1 if dilated else 2, pad=1)
        window = {"pad": 5 if dilated else 2}
        if dilated or reduced:
            window["dilation"] = 5 if dilated and reduced else 2
        chain.classifier(fully_conv, reduced, dropout, 3 if reduced else 6, **window)
    if need_fc8:
        if fully_conv:
            chain.convolve("fc8", 1000, 1)
        else:
            chain.add("fc8", "InnerProduct", num_output=1000)
        chain.add("prob", "Softmax")
    _freeze(net, freeze_layers)
    return net


def VGGNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    nopool: bool = False,
    dropout: bool = True,
    freeze_layers: Iterable[str] = (),
    dilate_pool4: bool = False,
) -> NetSpec:
    """VGG-16. With `nopool`, a convolution takes the place of each pooling."""
    chain, dilation = _Chain(net, from_layer), 2 if dilate_pool4 and not nopool else 1
    for stage, (outputs, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        window = {"pad": dilation, "dilation": dilation} if stage == 5 else {"pad": 1}
        for place in range(1, depth + 1):
            chain.convolve(f"conv{stage}_{place}", outputs, 3, **window)
            chain.rectify(f"{stage}_{place}")
        if stage == 5 and not need_fc:
            break
        keeps_size = {4: dilation > 1, 5: dilated}.get(stage)
        if nopool:
            chain.convolve(f"conv{stage}_{depth + 1}", outputs, 3, pad=1, stride=1 if keeps_size else 2)
        elif keeps_size:
            chain.pool(f"pool{stage}", 3, 1, pad=1)
        else:
            chain.pool(f"pool{stage}", 2, 2)
    if need_fc:
        kernel = 3 if reduced else 7
        dilation *= (2 if dilated else 1) * (3 if reduced else 1)
        chain.classifier(fully_conv, reduced, dropout, kernel, pad=kernel // 2 * dilation, dilation=dilation)
    _freeze(net, freeze_layers)
    return net


def _resnet_names(block: str, conv_prefix: str) -> dict[str, Any]:
    prefixes = {"conv_prefix": conv_prefix, "bn_prefix": f"bn{block}_", "scale_prefix": f"scale{block}_"}
    return prefixes | {"bn_postfix": "", "scale_postfix": ""}


def ResBody(
    net: NetSpec,
    from_layer: str,
    block_name: str,
    out2a: int,
    out2b: int,
    out2c: int,
    stride: int,
    use_branch1: bool,
    dilation: int = 1,
    **bn_param: Any,
) -> None:
    """A bottleneck block, whose top is `res` and the block's name."""
    name = f"res{block_name}"

    def branch(part: str, source: str, rectifies: bool, outputs: int, kernel: int, stride: int) -> str:
        spread = dilation if kernel > 1 else 1
        settings = _resnet_names(block_name, f"{name}_")
        settings.update(stride=stride, pad=kernel // 2 * spread, dilation=spread)
        ConvBNLayer(net, source, f"branch{part}", True, rectifies, outputs, kernel, **settings, **bn_param)
        return f"{name}_branch{part}"

    shortcut = branch("1", from_layer, False, out2c, 1, stride) if use_branch1 else from_layer
    narrowed = branch("2a", from_layer, True, out2a, 1, stride)
    filtered = branch("2b", narrowed, True, out2b, 3, 1)
    widened = branch("2c", filtered, False, out2c, 1, 1)
    net[name] = L.Eltwise(net[shortcut], net[widened])
    net[f"{name}_relu"] = L.ReLU(net[name], in_place=True)


def _resnet(net: NetSpec, source: str, depths: tuple[int, int], pools: bool, dilates: bool, **bn_param: Any) -> NetSpec:
    """`depths` are the numbers of blocks in the third and fourth stages."""
    ConvBNLayer(net, source, "conv1", True, True, 64, 7, 3, 2, **_resnet_names("", ""), **bn_param)
    _Chain(net, "conv1").pool("pool1", 3, 2)
    source = "pool1"
    middle = [["a", *(f"b{place}" for place in range(1, depth))] for depth in depths]
    for stage, letters in enumerate(["abc", *middle, "abc"], 2):
        width, dilation = 16 << stage, 2 if stage == 5 and dilates else 1
        for letter in letters:
            stride = 2 if letter == "a" and stage > 2 and dilation == 1 else 1
            block = f"{stage}{letter}"
            ResBody(net, source, block, width, width, 4 * width, stride, letter == "a", dilation, **bn_param)
            source = f"res{block}"
    if pools:
        net["pool5"] = L.Pooling(net[source], pool=P.Pooling.AVE, global_pooling=True)
    return net


def ResNet101Body(
    net: NetSpec, from_layer: str, use_pool5: bool = True, use_dilation_conv5: bool = False, **bn_param: Any
) -> NetSpec:
    return _resnet(net, from_layer, (4, 23), use_pool5, use_dilation_conv5, **bn_param)


def ResNet152Body(
    net: NetSpec, from_layer: str, use_pool5: bool = True, use_dilation_conv5: bool = False, **bn_param: Any
) -> NetSpec:
    return _resnet(net, from_layer, (8, 36), use_pool5, use_dilation_conv5, **bn_param)


def InceptionTower(
    net: NetSpec, from_layer: str, tower_name: str, layer_params: Iterable[Mapping[str, Any]], **bn_param: Any
) -> Any:
    """A chain of layers, each given by its `name` and settings. One with "pool" in its full name is a Pooling."""
    for given in layer_params:
        settings = dict(given)
        name = f"{tower_name}/{settings.pop('name')}"
        if "pool" in name:
            net[name] = L.Pooling(net[from_layer], **settings)
        else:
            ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **settings | bn_param)
        from_layer = name
    return net[from_layer]


def _numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number else name


def _convolutions(*layers: tuple[int, int, int], reduces: bool = False) -> list[dict[str, Any]]:
    """From each one's outputs, height and width. They keep the size, but for the last of a tower that `reduces`."""
    tower: list[dict[str, Any]] = [
        {"name": _numbered("conv", place), "num_output": outputs, "kernel_size": kernel, "stride": 1}
        | {"pad": [side // 2 for side in kernel]}
        for place, (outputs, *kernel) in enumerate(layers)
    ]
    if reduces:
        tower[-1].update(pad=0, stride=2)
    return tower


def _pooling(method: int, pad: int, stride: int) -> list[dict[str, Any]]:
    return [{"name": "pool", "pool": method, "kernel_size": 3, "pad": pad, "stride": stride}]


def _inception_towers(number: int) -> list[tuple[str, list[dict[str, Any]]]]:
    """Of Inception-v3's module with this number: the ending of each tower's name, and its layers."""
    halving = ("", _pooling(P.Pooling.MAX, 0, 2))
    if number == 3:
        deep = _convolutions((64, 1, 1), (96, 3, 3), (96, 3, 3), reduces=True)
        return [("", _convolutions((384, 3, 3), reduces=True)), ("/tower", deep), halving]
    if number == 8:
        deep = _convolutions((192, 1, 1), (192, 1, 7), (192, 7, 1), (192, 3, 3), reduces=True)
        return [("/tower", _convolutions((192, 1, 1), (320, 3, 3), reduces=True)), ("/tower_1", deep), halving]
    if number < 3:
        direct, pooled = 64, 64 if number else 32
        short, long = [(48, 1, 1), (64, 5, 5)], [(64, 1, 1), (96, 3, 3), (96, 3, 3)]
    elif number < 8:
        direct, pooled, inner = 192, 192, {4: 128, 7: 192}.get(number, 160)
        short = [(inner, 1, 1), (inner, 1, 7), (192, 7, 1)]
        long = [(inner, 1, 1), (inner, 7, 1), (inner, 1, 7), (inner, 7, 1), (192, 1, 7)]
    else:
        direct, pooled = 320, 192
        short, long = [(384, 1, 1)], [(448, 1, 1), (384, 3, 3)]
    pooling = _pooling(P.Pooling.MAX if number == 10 else P.Pooling.AVE, 1, 1)
    return [
        ("", _convolutions((direct, 1, 1))),
        ("/tower", _convolutions(*short)),
        ("/tower_1", _convolutions(*long)),
        ("/tower_2", pooling + _convolutions((pooled, 1, 1))),
    ]


def InceptionV3Body(net: NetSpec, from_layer: str, output_pred: bool = False, **bn_param: Any) -> NetSpec:
    stem = [(32, 3, 0, 2), (32, 3, 0, 1), (64, 3, 1, 1), (80, 1, 0, 1), (192, 3, 0, 1)]
    for place, sizes in enumerate(stem):
        source, from_layer = from_layer, _numbered("conv", place)
        ConvBNLayer(net, source, from_layer, True, True, *sizes, use_scale=False, **bn_param)
        if pooling := {2: "pool", 4: "pool_1"}.get(place):
            _Chain(net, from_layer).pool(pooling, 3, 2, pad=0)
            from_layer = pooling
    for number in range(11):
        module, tops = _numbered("mixed", number), []
        for ending, tower in _inception_towers(number):
            name = module + ending
            tops.append(InceptionTower(net, from_layer, name, tower, **bn_param))
            # In the last two modules, the middle towers end in two convolutions side by side.
            if number > 8 and ending in ("/tower", "/tower_1"):
                last, fork = f"{name}/{tower[-1]['name']}", _convolutions((384, 1, 3), (384, 3, 1))
                halves = [InceptionTower(net, last, f"{name}/mixed", [half], **bn_param) for half in fork]
                tops[-1] = net[f"{name}/mixed"] = L.Concat(*halves, axis=1)
        from_layer = f"{module}/join"
        net[from_layer] = L.Concat(*tops, axis=1)
    if output_pred:
        chain = _Chain(net, from_layer)
        chain.add("pool_3", "Pooling", pool=P.Pooling.AVE, kernel_size=8, pad=0, stride=1)
        chain.add("softmax", "InnerProduct", num_output=1008)
        chain.add("softmax_prob", "Softmax")
    return net


def CreateMultiBoxHead(
    net: NetSpec,
    data_layer: str = "data",
    num_classes: int = 0,
    from_layers: Sequence[str] = (),
    use_objectness: bool = False,
    normalizations: Sequence[float] = (),
    use_batchnorm: bool = True,
    lr_mult: float = 1,
    use_scale: bool = True,
    min_sizes: Sequence[Any] = (),
    max_sizes: Sequence[Any] = (),
    prior_variance: Sequence[float] = (0.1,),
    aspect_ratios: Sequence[Any] = (),
    steps: Sequence[float] = (),
    img_height: int = 0,
    img_width: int = 0,
    share_location: bool = True,
    flip: bool = True,
    clip: bool = True,
    offset: float = 0.5,
    inter_layer_depth: Sequence[int] = (),
    kernel_size: Any = 1,
    pad: Any = 0,
    conf_postfix: str = "",
    loc_postfix: str = "",
    **bn_param: Any,
) -> list[Any]:
    """Predict from each of `from_layers`. Gives the joined locations, scores and priors, and perhaps objectness.

    Each list has an entry for each of those layers, or is empty. As in the fork, `use_scale` has no effect.
    """
    if num_classes < 1:
        raise ValueError("num_classes must be 1 or more")
    lists = [normalizations, inter_layer_depth, min_sizes, max_sizes, aspect_ratios, steps]
    if not min_sizes or any(len(each) not in (0, len(from_layers)) for each in lists):
        raise ValueError("min_sizes, and each other list that is given, needs an entry for each of from_layers")
    common: dict[str, Any] = {"clip": clip, "variance": prior_variance, "offset": offset}
    if img_height and img_width:
        common |= {"img_size": img_height} if img_height == img_width else {"img_h": img_height, "img_w": img_width}
    # For each kind of prediction: its name's ending, and its channels for each prior.
    heads = {"loc": (loc_postfix, 4 if share_location else 4 * num_classes), "conf": (conf_postfix, num_classes)}
    kinds = [*heads, "priorbox", *["objectness"] * use_objectness]
    heads["objectness"] = ("", 2)
    parts: dict[str, list[Any]] = {kind: [] for kind in kinds}

    for place, source in enumerate(from_layers):
        entries: list[Any] = [each[place] if each else [] for each in lists]
        norm, depth, smallest, largest, ratios, step = entries
        if normalizations and norm != -1:
            scaling = {"scale_filler": _constant(norm), "across_spatial": False, "channel_shared": False}
            _Chain(net, source).add(f"{source}_norm", "Normalize", **scaling)
            source += "_norm"
        if depth and depth > 0:
            ConvBNLayer(
                net, source, f"{source}_inter", use_batchnorm, True, depth, 3, 1, 1, lr_mult=lr_mult, **bn_param
            )
            source += "_inter"
        smallest, largest, ratios = map(_listed, (smallest, largest, ratios))
        if len(largest) not in (0, len(smallest)):
            raise ValueError(f"{source} needs a max_size for each min_size, or none")
        priors = len(smallest) * (1 + len(ratios) * (2 if flip else 1)) + len(largest)
        boxes = {"min_size": smallest, "max_size": largest} | ({"step": step} if step else {})
        boxes |= {"aspect_ratio": ratios, "flip": flip} if ratios else {}
        for kind in kinds:
            name = f"{source}_mbox_{kind}"
            if kind == "priorbox":
                net[name] = L.PriorBox(net[source], net[data_layer], **boxes, **common)
                parts[kind].append(net[name])
                continue
            name, outputs = name + heads[kind][0], priors * heads[kind][1]
            ConvBNLayer(
                net, source, name, use_batchnorm, False, outputs, kernel_size, pad, 1, lr_mult=lr_mult, **bn_param
            )
            chain = _Chain(net, name)
            chain.add(f"{name}_perm", "Permute", order=[0, 2, 3, 1])
            chain.add(f"{name}_flat", "Flatten", axis=1)
            parts[kind].append(chain.top)

    for kind, tops in parts.items():
        net[f"mbox_{kind}"] = L.Concat(*tops, axis=2 if kind == "priorbox" else 1)
    return [net[f"mbox_{kind}"] for kind in kinds]


__all__ = [
    "ConvBNLayer",
    "CreateAnnotatedDataLayer",
    "CreateMultiBoxHead",
    "InceptionTower",
    "InceptionV3Body",
    "L",
    "P",
    "ResBody",
    "ResNet101Body",
    "ResNet152Body",
    "UnpackVariable",
    "VGGNetBody",
    "ZFNetBody",
    "caffe",
    "caffe_pb2",
    "check_if_exist",
    "make_if_not_exist",
    "os",
    "xrange",
]
