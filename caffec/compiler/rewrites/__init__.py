"""Rewrites that keep what a net computes, for the compiler and the exporters alike."""
