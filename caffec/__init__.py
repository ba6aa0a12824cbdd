"""caffec: a graph compiler and runtime that replaces Caffe."""
