"""The passes that fit a graph to the kernels of a backend."""
