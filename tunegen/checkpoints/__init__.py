"""Other libraries' quantized checkpoints: their configs, their tensors, and the problems that a model poses."""

from tunegen.checkpoints.decoding import load_weight

__all__ = ["load_weight"]
