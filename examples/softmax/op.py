import tunegen


class Softmax(tunegen.Op):
    name = "softmax"
    fields = {"m": tunegen.Size(), "n": tunegen.Size(multiple_of=8)}
    buckets = (16, 256, 4096)
    scalars = {"scale": tunegen.Scalar("float32", default=0.75)}

    def tensors(self, p):
        rows = tunegen.Spec((p.m, p.n), "bfloat16")
        return {"x": rows, "y": rows}

    def reference(self, p, inputs):
        return (inputs["scale"] * inputs["x"].double()).softmax(-1)
