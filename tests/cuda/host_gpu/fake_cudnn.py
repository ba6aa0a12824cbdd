"""cuDNN's stand-in. It knows a convolution only by its descriptors, and refuses what cuDNN refuses."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from caffec.backends.cpu.reference import convolution as reference
from caffec.backends.cuda.libraries.cudnn import AlgoPerf
from caffec.ir import opset
from caffec.ir.layout import Layout, channels_last, row_major
from caffec.ir.window import Window
from tests.cuda.host_gpu.machine import Work, array_at, machine
from tests.cuda.host_gpu.stand_in import Refusal, StandIn, as_tf32, blend, put, scalar_at, widened

_NOT_SUPPORTED, _EXECUTION_FAILED = 3000, 5000
# An array of uint16 holds the bits of bfloat16.
_DTYPES = {0: "float32", 1: "float64", 2: "float16", 9: "uint16"}
_RELU, _IDENTITY, _PRECOMPUTED_GEMM = 1, 5, 1
# In every direction, the others take no channels-last filters.
_GEMMS = (0, 1)
_DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 1, 3

# Made-up algorithms, fastest first, with their workspace. 4 never runs, and 2 needs more than any GPU has.
_WORKSPACES = {4: None, 2: 1 << 40, 0: 4096, 1: 512}


def _ints(address, count):
    return tuple((ctypes.c_int * count).from_address(address))


class FakeCudnn(StandIn):
    bad_parameter = 2000

    def __init__(self):
        super().__init__()
        self.workspaces = dict(_WORKSPACES)
        # Algorithms that the search times on tensor cores, and those that FMA_MATH then refuses.
        self.timed_on_tensor_cores = self.needing_tf32 = ()
        # Algorithms whose results are a tenth off, and those that fail when they are run.
        self.wrong = self.failing = ()
        self.can_fuse = self.can_be_captured = True
        # The math type of the last convolution that ran.
        self.math = None

    def cudnnGetProperty(self, type, value):
        put(ctypes.c_int, value, 0)

    def cudnnCreate(self, handle):
        self.create(handle, None)

    def cudnnSetStream(self, handle, streamId):
        self.objects[handle] = machine.streams[streamId]

    # Descriptors.

    def cudnnCreateTensorDescriptor(self, tensorDesc):
        self.create(tensorDesc, SimpleNamespace(kind="tensor"))

    def cudnnCreateFilterDescriptor(self, filterDesc):
        self.create(filterDesc, SimpleNamespace(kind="filter"))

    def cudnnCreateConvolutionDescriptor(self, convDesc):
        self.create(convDesc, SimpleNamespace(kind="convolution", groups=1, math=_DEFAULT_MATH))

    def cudnnCreateActivationDescriptor(self, activationDesc):
        self.create(activationDesc, SimpleNamespace(kind="activation"))

    def cudnnDestroyActivationDescriptor(self, activationDesc):
        assert self.objects.pop(activationDesc).kind == "activation"

    def cudnnSetActivationDescriptor(self, activationDesc, mode, reluNanOpt, coef):
        activation = self._get(activationDesc, "activation")
        activation.mode, activation.keeps_nan = mode, reluNanOpt

    def cudnnDestroyTensorDescriptor(self, tensorDesc):
        assert self.objects.pop(tensorDesc).kind == "tensor"

    def cudnnDestroyFilterDescriptor(self, filterDesc):
        assert self.objects.pop(filterDesc).kind == "filter"

    def cudnnDestroyConvolutionDescriptor(self, convDesc):
        assert self.objects.pop(convDesc).kind == "convolution"

    def cudnnSetTensorNdDescriptor(self, tensorDesc, dataType, nbDims, dimA, strideA):
        self._set_array(self._get(tensorDesc, "tensor"), dataType, _ints(dimA, nbDims), _ints(strideA, nbDims))

    def cudnnSetFilterNdDescriptor(self, filterDesc, dataType, format, nbDims, filterDimA):
        shape = _ints(filterDimA, nbDims)
        strides = Layout.packed(shape, {0: row_major, 1: channels_last}[format](nbDims)).strides
        self._get(filterDesc, "filter").nhwc = bool(format)
        self._set_array(self._get(filterDesc, "filter"), dataType, shape, strides)

    def cudnnSetConvolutionNdDescriptor(self, convDesc, arrayLength, padA, filterStrideA, dilationA, mode, computeType):
        conv = self._get(convDesc, "convolution")
        conv.stride, conv.pad, conv.dilation = (_ints(each, arrayLength) for each in (filterStrideA, padA, dilationA))
        conv.flips, conv.dtype = mode == 0, _DTYPES[computeType]

    def cudnnSetConvolutionGroupCount(self, convDesc, groupCount):
        self._get(convDesc, "convolution").groups = groupCount

    def cudnnSetConvolutionMathType(self, convDesc, mathType):
        self._get(convDesc, "convolution").math = mathType

    # The three directions. `_problem` takes the descriptors of x, w and y, in that order.

    def cudnnGetConvolutionForwardWorkspaceSize(self, handle, xDesc, wDesc, convDesc, yDesc, algo, sizeInBytes):
        problem = self._problem(convDesc, xDesc, wDesc, yDesc)
        if not problem.allows_tf32 and algo in self.needing_tf32:
            raise Refusal(_NOT_SUPPORTED)
        put(ctypes.c_size_t, sizeInBytes, self._workspace(problem, algo))

    def cudnnGetConvolutionBackwardDataWorkspaceSize(self, handle, wDesc, dyDesc, convDesc, dxDesc, algo, sizeInBytes):
        self.cudnnGetConvolutionForwardWorkspaceSize(handle, dxDesc, wDesc, convDesc, dyDesc, algo, sizeInBytes)

    # fmt: off
    def cudnnGetConvolutionBackwardFilterWorkspaceSize(
        self, handle, xDesc, dyDesc, convDesc, gradDesc, algo, sizeInBytes
    ):
        self.cudnnGetConvolutionForwardWorkspaceSize(handle, xDesc, gradDesc, convDesc, dyDesc, algo, sizeInBytes)

    def cudnnFindConvolutionForwardAlgorithmEx(
        self, handle, xDesc, x, wDesc, w, convDesc, yDesc, y,
        requestedAlgoCount, returnedAlgoCount, perfResults, workSpace, workSpaceSizeInBytes,
    ):
        problem = self._problem(convDesc, xDesc, wDesc, yDesc).at(x, w, y, workSpace, workSpaceSizeInBytes)
        self._find(handle, problem, problem.y, requestedAlgoCount, returnedAlgoCount, perfResults)

    def cudnnFindConvolutionBackwardDataAlgorithmEx(
        self, handle, wDesc, w, dyDesc, dy, convDesc, dxDesc, dx,
        requestedAlgoCount, returnedAlgoCount, perfResults, workSpace, workSpaceSizeInBytes,
    ):
        problem = self._problem(convDesc, dxDesc, wDesc, dyDesc).at(dx, w, dy, workSpace, workSpaceSizeInBytes)
        self._find(handle, problem, problem.x, requestedAlgoCount, returnedAlgoCount, perfResults)

    def cudnnFindConvolutionBackwardFilterAlgorithmEx(
        self, handle, xDesc, x, dyDesc, y, convDesc, dwDesc, dw,
        requestedAlgoCount, returnedAlgoCount, perfResults, workSpace, workSpaceSizeInBytes,
    ):
        problem = self._problem(convDesc, xDesc, dwDesc, dyDesc).at(x, dw, y, workSpace, workSpaceSizeInBytes)
        self._find(handle, problem, problem.w, requestedAlgoCount, returnedAlgoCount, perfResults)

    def cudnnConvolutionForward(
        self, handle, alpha, xDesc, x, wDesc, w, convDesc, algo, workSpace, workSpaceSizeInBytes, beta, yDesc, y
    ):
        p = self._problem(convDesc, xDesc, wDesc, yDesc).at(x, w, y, workSpace, workSpaceSizeInBytes)
        self._run(handle, p, algo, alpha, beta, reference.conv, opset.Conv(p.window, p.groups), p.x, p.w, p.y)

    def cudnnConvolutionBiasActivationForward(
        self, handle, alpha1, xDesc, x, wDesc, w, convDesc, algo, workSpace, workSpaceSizeInBytes,
        alpha2, zDesc, z, biasDesc, bias, activationDesc, yDesc, y,
    ):
        p = self._problem(convDesc, xDesc, wDesc, yDesc).at(x, w, y, workSpace, workSpaceSizeInBytes)
        activation = self._get(activationDesc, "activation")
        residual_layout, bias_layout, (shape, _, dtype) = layouts = [
            self._get(each, "tensor").layout for each in (zDesc, biasDesc, yDesc)
        ]
        takes_mode = activation.mode == _RELU or (activation.mode, algo) == (_IDENTITY, _PRECOMPUTED_GEMM)
        takes_bias = bias_layout[::2] == ((1, shape[1], *[1] * (len(shape) - 2)), dtype) and bias_layout[1][1] == 1
        if activation.keeps_nan or residual_layout != layouts[2] or not (takes_mode and takes_bias and self.can_fuse):
            raise Refusal(_NOT_SUPPORTED)
        (residual, biases), spans = zip(array_at(z, *residual_layout), array_at(bias, *bias_layout), strict=True)
        p.spans += spans
        factor, zero = scalar_at(alpha2, p.sums), ctypes.c_double(0)
        assert scalar_at(alpha1, p.sums) == 1 and z % 16 == bias % 16 == 0

        def fused(op, first, second):
            total = reference.conv(op, first, second) + widened(biases) + (factor * widened(residual) if factor else 0)
            return np.fmax(total, 0) if activation.mode == _RELU else total

        self._run(handle, p, algo, alpha1, ctypes.addressof(zero), fused, opset.Conv(p.window, p.groups), p.x, p.w, p.y)

    def cudnnConvolutionBackwardData(
        self, handle, alpha, wDesc, w, dyDesc, dy, convDesc, algo, workSpace, workSpaceSizeInBytes, beta, dxDesc, dx
    ):
        p = self._problem(convDesc, dxDesc, wDesc, dyDesc).at(dx, w, dy, workSpace, workSpaceSizeInBytes)
        op = opset.ConvDataGrad(p.window, p.groups, p.x.shape[2:])
        self._run(handle, p, algo, alpha, beta, reference.conv_data_grad, op, p.y, p.w, p.x)

    def cudnnConvolutionBackwardFilter(
        self, handle, alpha, xDesc, x, dyDesc, dy, convDesc, algo, workSpace, workSpaceSizeInBytes, beta, dwDesc, dw
    ):
        p = self._problem(convDesc, xDesc, dwDesc, dyDesc).at(x, dw, dy, workSpace, workSpaceSizeInBytes)
        op = opset.ConvWeightGrad(p.window, p.groups)
        self._run(handle, p, algo, alpha, beta, reference.conv_weight_grad, op, p.x, p.y, p.w)
    # fmt: on

    def _get(self, handle, kind):
        assert self.objects[handle].kind == kind
        return self.objects[handle]

    def _set_array(self, descriptor, data_type, shape, strides):
        assert min(shape) > 0 and min(strides) > 0 and math.prod(shape) < 2**31
        descriptor.layout = (shape, strides, _DTYPES[data_type])

    def _problem(self, conv, x, w, y):
        arrays = self._get(x, "tensor"), self._get(w, "filter"), self._get(y, "tensor")
        return _Problem(self._get(conv, "convolution"), arrays[1].nhwc, *(each.layout for each in arrays))

    def _workspace(self, problem, algo):
        if self.workspaces.get(algo) is None or (problem.nhwc and algo not in _GEMMS):
            raise Refusal(_NOT_SUPPORTED)
        return self.workspaces[algo]

    def _find(self, handle, problem, out, requested, returned, results):
        stream = self.objects[handle]
        stream.refuse_if_capturing()
        stream.submit(Work("cudnn find", lambda: blend(out, np.float32(np.nan), 1, 0), problem.spans))
        stream.finish()
        trials = list(self.workspaces.items())[:requested]
        put(ctypes.c_int, returned, len(trials))
        for trial, (algo, size) in zip((AlgoPerf * requested).from_address(results), trials, strict=False):
            size = None if problem.nhwc and algo not in _GEMMS else size
            trial.algo, trial.status, trial.memory = algo, _NOT_SUPPORTED if size is None else 0, size or 0
            trial.mathType = _TENSOR_OP_MATH if algo in self.timed_on_tensor_cores else _DEFAULT_MATH

    def _run(self, handle, problem, algo, alpha, beta, function, op, first, second, out):
        assert problem.workspace.size >= self._workspace(problem, algo)
        assert not np.may_share_memory(first, out) and not np.may_share_memory(second, out)
        if algo in self.failing or not (self.can_be_captured or self.objects[handle].captured is None):
            raise Refusal(_EXECUTION_FAILED)
        factors = scalar_at(alpha, problem.sums) * (1.1 if algo in self.wrong else 1), scalar_at(beta, problem.sums)
        operand, self.math = as_tf32 if problem.allows_tf32 else widened, problem.math

        def run():
            problem.workspace.fill(0xFF)
            with np.errstate(all="ignore"):
                blend(out, function(op, operand(first), operand(second)), *factors)

        self.objects[handle].submit(Work(f"cudnn algorithm {algo}", run, problem.spans))


class _Problem:
    def __init__(self, conv, nhwc, *layouts):
        (x, w, y), _, dtypes = zip(*layouts, strict=True)
        # 16-bit floats are summed in float32, and bfloat16 needs Ampere.
        self.nhwc, self.sums, self.math = nhwc, conv.dtype, conv.math
        assert len(set(dtypes)) == 1 and conv.dtype == ("float64" if dtypes[0] == "float64" else "float32")
        is_nhwc = [strides == Layout.packed(shape, channels_last(len(shape))).strides for shape, strides, _ in layouts]
        if (nhwc and not all(is_nhwc)) or (dtypes[0] == "uint16" and machine.major < 8):
            raise Refusal(_NOT_SUPPORTED)
        assert len(x) == len(w) == len(y) == len(conv.pad) + 2 and len(x) in (4, 5)
        self.window, self.groups = Window(w[2:], conv.stride, conv.pad, conv.dilation), conv.groups
        assert x[1] == w[1] * conv.groups and w[0] % conv.groups == 0
        axes = zip(x[2:], conv.pad, self.window.extent, conv.stride, strict=True)
        assert y == (x[0], w[0], *((size + 2 * pad - extent) // stride + 1 for size, pad, extent, stride in axes))
        self.allows_tf32 = dtypes[0] == "float32" and conv.math != _FMA_MATH
        self._flips, self._layouts = conv.flips, layouts

    def at(self, x, w, y, workspace, workspace_size):
        assert x % 16 == w % 16 == y % 16 == workspace % 16 == 0
        places = [array_at(address, *layout) for address, layout in zip((x, w, y), self._layouts, strict=True)]
        places.append(array_at(workspace, (workspace_size,), (1,), "uint8"))
        (self.x, self.w, self.y, self.workspace), self.spans = zip(*places, strict=True)
        if self._flips:
            self.w = np.flip(self.w, range(2, self.w.ndim))
        return self
