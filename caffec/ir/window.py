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

    @property
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def convolved(self, size: Shape) -> Shape:
        """The output size of a convolution. Caffe truncates toward zero, so a window may overhang."""
        axes = zip(size, self.pad, self.extent, self.stride, strict=True)
        return tuple(int((n + 2 * p - e) / s) + 1 for n, p, e, s in axes)

    def deconvolved(self, size: Shape) -> Shape:
        axes = zip(size, self.pad, self.extent, self.stride, strict=True)
        return tuple(s * (n - 1) + e - 2 * p for n, p, e, s in axes)

    def padding(self, size: Shape, positions: Shape) -> tuple[tuple[int, int], ...]:
        """The padding before and after each axis that puts all `positions` of the window inside."""
        axes = zip(size, positions, self.pad, self.extent, self.stride, strict=True)
        return tuple((p, max(0, (count - 1) * s + e - n - p)) for n, count, p, e, s in axes)
