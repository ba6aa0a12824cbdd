"""Published nets, solvers and weights. `--full-corpus` runs every net, at its declared size."""
