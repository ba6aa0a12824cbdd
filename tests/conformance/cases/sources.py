"""Layers that only bring data in or take it out."""

EXEMPT = {
    "Input": "every case is fed through it",
    **dict.fromkeys(
        ["Data", "DummyData", "HDF5Data", "HDF5Output", "ImageData", "MemoryData", "WindowData"],
        "runs on the host whatever the engine, and is tested in tests/data",
    ),
}
