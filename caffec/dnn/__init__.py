"""What scripts use of OpenCV 4's `cv2.dnn` to run Caffe's files, under OpenCV's names."""

from caffec.dnn.custom import registerLayer, unregisterLayer
from caffec.dnn.layers import Layer
from caffec.dnn.models import ClassificationModel, DetectionModel, Model
from caffec.dnn.net import DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16, Net, readNet, readNetFromCaffe
from caffec.dnn.patching import install

__all__ = [
    "DNN_TARGET_CUDA",
    "DNN_TARGET_CUDA_FP16",
    "ClassificationModel",
    "DetectionModel",
    "Layer",
    "Model",
    "Net",
    "install",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]

DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV, DNN_BACKEND_CUDA = 0, 3, 5
DNN_TARGET_CPU = 0
