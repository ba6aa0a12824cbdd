"""NVIDIA's libraries, through ctypes: CuPy has no cuDNN, and refuses to call cuBLAS while a graph is captured."""
