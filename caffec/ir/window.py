"""The geometry that convolution and pooling share."""

from dataclasses import dataclass

from caffec.ir.types import Shape


@dataclass(frozen=True)
class Window:
    """A sliding window, with one entry per spatial axis in each field."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    def is_valid(self, axes: int) -> bool:
        fields = (self.kernel, self.stride, self.pad, self.dilation)
        positive = all(size > 0 for size in (*self.kernel, *self.stride, *self.dilation))
        return positive and all(len(field) == axes for field in fields)

    @property
    def unpadded(self) -> "Window":
        return Window(self.kernel, self.stride, (0,) * len(self.pad), self.dilation)

    @property
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def convolved(self, size: Shape) -> Shape:
        """The output size of a convolution. Caffe truncates toward zero, so a window may overhang."""
        spans = (n + 2 * p - e for n, p, e in zip(size, self.pad, self.extent, strict=True))
        return tuple((n // s if n >= 0 else -(-n // s)) + 1 for n, s in zip(spans, self.stride, strict=True))

    def deconvolved(self, size: Shape) -> Shape:
        axes = zip(size, self.pad, self.extent, self.stride, strict=True)
        return tuple(s * (n - 1) + e - 2 * p for n, p, e, s in axes)

    def padding(self, size: Shape, positions: Shape) -> tuple[tuple[int, int], ...]:
        """The padding before and after each axis that puts all `positions` of the window inside.

        It is the whole pad even where a stride skips the end of it, and so is the same for every size.
        """
        axes = zip(size, positions, self.pad, self.extent, self.stride, strict=True)
        return tuple((p, max(p, (count - 1) * s + e - n - p)) for n, count, p, e, s in axes)


POINTWISE = Window((1, 1), (1, 1), (0, 0), (1, 1))
