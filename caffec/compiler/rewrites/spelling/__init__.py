"""Spells computations in the layers that another reader of Caffe files has, for the importer and the exporter alike."""

from caffec.compiler.rewrites.spelling.layers import respell, spell
from caffec.compiler.rewrites.spelling.vocabulary import Vocabulary

__all__ = ["Vocabulary", "respell", "spell"]
