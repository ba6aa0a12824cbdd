"""Layers from forks of Caffe that published models use. Each module declares its own prototxt fields."""
