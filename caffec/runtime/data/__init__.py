"""The layers that read and write data sets, by layer type."""

from caffec.layers.host import HostLayer
from caffec.registry import Registry
from caffec.runtime.data.annotated_data import AnnotatedData
from caffec.runtime.data.database_data import DatabaseData
from caffec.runtime.data.dummy_data import DummyData
from caffec.runtime.data.hdf5_data import HDF5Data
from caffec.runtime.data.hdf5_output import HDF5Output
from caffec.runtime.data.image_data import ImageData
from caffec.runtime.data.label_maps import DenseImageData, ImageLabelmapData, ImageSegData
from caffec.runtime.data.memory_data import MemoryData
from caffec.runtime.data.window_data import WindowData

sources: Registry[type[HostLayer]] = Registry("data source")
sources.add("AnnotatedData", AnnotatedData)
sources.add("Data", DatabaseData)
sources.add("DenseImageData", DenseImageData)
sources.add("DummyData", DummyData)
sources.add("HDF5Data", HDF5Data)
sources.add("HDF5Output", HDF5Output)
sources.add("ImageData", ImageData)
sources.add("ImageLabelmapData", ImageLabelmapData)
sources.add("ImageSegData", ImageSegData)
sources.add("MemoryData", MemoryData)
sources.add("WindowData", WindowData)
