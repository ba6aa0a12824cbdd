"""Layers from forks of Caffe that published models use. Their prototxt fields are in `caffec/proto/forks`."""
