"""From Python functions that describe kernels to machine code that runs."""
