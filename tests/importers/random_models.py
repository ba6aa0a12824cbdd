"""Seeded chains of the operators that are never refused, with any settings."""

import math
import random

from tests.importers.models import model, run_onnx, sample, weights


class Chain:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.first = self.shape = (self.pick(1, 1, 2), self.pick(1, 4, 6, 8), *self.ints(4, 12))
        self.lines, self.constants = [], {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def ints(self, low, high, count=2):
        return [self.random.randint(low, high) for _ in range(count)]

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def conv(self):
        channels, kernel, groups = self.shape[1], self.ints(1, 4), self.pick(1, self.shape[1])
        filters, bias = self.constant(weights(channels, channels // groups, *kernel)), self.constant(weights(channels))
        stride, dilation = self.ints(1, 3), self.pick([1, 1], self.ints(1, 2))
        settings = f"group={groups}, strides={stride}, dilations={dilation}, pads={self.ints(0, 3, 4)}"
        if self.pick(True, False):
            return f"Y = Conv<{settings}>(X, {filters}, {bias})"
        more = [self.random.randrange(each) for each in stride]
        return f"Y = ConvTranspose<{settings}, output_padding={more}>(X, {filters}, {bias})"

    def pool(self):
        kernel = [self.random.randint(1, min(size, 5)) for size in self.shape[2:]]
        pads = self.pick([0] * 4, [self.random.randrange(each) for each in kernel * 2], [k // 2 for k in kernel * 2])
        settings = f"kernel_shape={kernel}, strides={self.ints(1, 3)}, pads={pads}, ceil_mode={self.pick(0, 1)}"
        return self.pick(
            f"Y = MaxPool<{settings}>(X)", f"Y = AveragePool<{settings}, count_include_pad={self.pick(0, 1)}>(X)"
        )

    def resize(self):
        mode = self.pick("nearest", "linear", "linear", "cubic")
        origin = self.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        rounding = self.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        settings = f'mode="{mode}", coordinate_transformation_mode="{origin}", nearest_mode="{rounding}"'
        sizes = self.pick(self.ints(2, 20), [size * self.pick(1, 2, 2, 4) for size in self.shape[2:]])
        sizes = self.pick(sizes, sizes, [max(size // 2, 2) for size in self.shape[2:]])
        return f"Y = Resize<{settings}>(X, , , {self.constant([*self.shape[:2], *sizes])})"

    def pad(self):
        mode = self.pick("constant", "constant", "edge", "reflect")
        top, left, bottom, right = self.ints(-1 if mode == "constant" else 0, min(3, min(self.shape[2:]) - 1), 4)
        channels = self.pick(0, 0, 2) * (mode == "constant")
        pads = self.constant([0, channels, top, left, 0, channels, bottom, right])
        return f'Y = Pad<mode="{mode}">(X, {pads}, {self.constant(self.pick(0, 0, 1.5))})'

    def slice(self):
        axis, step = self.pick(1, 2, 3), self.pick(1, 1, 2, 3, -1, -2)
        bounds = sorted(self.ints(0, self.shape[axis]), reverse=step < 0)
        return f"Y = Slice(X, {', '.join(self.constant([each]) for each in (*bounds, axis, step))})"

    def shuffle(self):
        batch, channels, height, width = self.shape
        groups = self.pick(*(each for each in range(1, channels + 1) if channels % each == 0))
        table, back = self.constant([batch, groups, -1, height, width]), self.constant([*self.shape])
        return self.pick(
            f"Ya = Reshape(X, {table}) Yb = Transpose<perm=[0, 2, 1, 3, 4]>(Ya) Y = Reshape(Yb, {back})",
            f'Y = DepthToSpace<blocksize=2, mode="{self.pick("CRD", "DCR")}">(X)',
            "Y = SpaceToDepth<blocksize=2>(X)",
        )

    def gate(self):
        """The input with a reduction of itself, or with a constant, along any axes."""
        axes = sorted(self.random.sample([1, 2, 3], self.pick(1, 2, 3)))
        shape = [1 if axis in (0, *axes) else size for axis, size in enumerate(self.shape)]
        other = self.pick("Ya", "Ya", self.constant(weights(*shape[self.pick(0, 1) :])))
        kind = self.pick("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2")
        operands = self.pick(f"X, {other}", f"{other}, X")
        return f"Ya = {kind}(X, {self.constant(axes)}) Y = {self.pick('Add', 'Mul', 'Sub', 'Max', 'Min')}({operands})"

    def activate(self):
        return self.pick(
            f"Y = Clip(X, {self.constant(self.pick(0, -1))}, {self.constant(self.pick(6, 0.5))})",
            f"Y = {self.pick('HardSigmoid', 'HardSwish', 'Mish', 'Relu', 'LeakyRelu', 'Elu')}(X)",
            "Ya = Sigmoid(X) Y = Mul(X, Ya)",
            f"Y = LpNormalization<axis={self.pick(1, -1)}>(X)",
        )

    def model(self, lines):
        ends = [("x", *(f"t{number}" for number in range(len(lines) - 1)), "y")[n : n + 2] for n in range(len(lines))]
        text = "\n".join(line.replace("X", x).replace("Y", y) for line, (x, y) in zip(lines, ends, strict=True))
        return model(text, self.first, **self.constants)

    def grow(self):
        """A node is kept if ONNX Runtime takes it, and gives something."""
        kinds = self.conv, self.pool, self.pool, self.resize, self.pad, self.slice, self.shuffle, self.gate
        line = self.pick(*kinds, self.activate)()
        try:
            source = self.model([*self.lines, line])
            shape = run_onnx(source, sample(source))["y"].shape
        except Exception:
            return
        if min(shape[1:]) > 0 and min(shape[2:]) > 1 and math.prod(shape) < 20_000:
            self.lines, self.shape = [*self.lines, line], shape


def random_model(seed, length):
    chain = Chain(seed)
    while len(chain.lines) < length:
        chain.grow()
    return chain.model(chain.lines)
