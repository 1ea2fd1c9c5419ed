"""Quantized weights: their formats, their packed layout, and rounding a dense matrix into one."""
