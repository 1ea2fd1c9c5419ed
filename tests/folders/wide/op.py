"""An op with every kind of operand: in place, several outputs, a zeroed one, and scalars of several types."""

from typing import ClassVar

import tunegen


class Wide(tunegen.Op):
    name = "wide"
    fields: ClassVar = {"m": tunegen.Size(), "n": tunegen.Size()}
    buckets = (4, 64)
    outputs, in_place, zeroed = ("totals", "places"), ("x",), ("totals",)
    scalars: ClassVar = {
        "factor": tunegen.Scalar("float32"),
        "step": tunegen.Scalar("int32", default=-3),
        "start": tunegen.Scalar("int64", default=2**40),
    }
    repeatable = False

    def tensors(self, p):
        rows = tunegen.Spec((p.m, p.n), "float32")
        return {"totals": tunegen.Spec((p.m,), "float32"), "x": rows, "places": tunegen.Spec((p.m + 1,), "int64")}

    def reference(self, p, inputs):
        import torch

        x = inputs["x"].double()
        places = inputs["start"] + inputs["step"] * torch.arange(p.m + 1, device=x.device)
        return {"x": x * inputs["factor"] + 0.5, "totals": x.abs().sum(1), "places": places}
