"""y[m, n] = x[m, k] . w[n, k]^T + bias, with 8-bit weights and 16-bit activations."""

from tunegen.ops.w4a16 import W4A16
from tunegen.problems import OneOf
from tunegen.weights.formats import formats_of_width


class W8A16(W4A16):
    name = "w8a16"
    fields = {**W4A16.fields, "format": OneOf(*formats_of_width(8))}
