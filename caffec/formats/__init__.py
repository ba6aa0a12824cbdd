"""Caffe's binary files: blobs, weights and solver states."""
