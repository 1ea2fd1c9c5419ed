"""y[m, n] = relu(x[m, n] + bias[n]). Change it to your own op."""

import tunegen


class BiasReluOp(tunegen.Op):
    name = "bias_relu"
    fields = {"m": tunegen.Size(), "n": tunegen.Size()}
    buckets = (1, 16, 256, 4096)  # m is a run-time argument, and each of these ranges shares a winner

    def tensors(self, p):
        """The inputs, then the output."""
        return {
            "x": tunegen.Spec((p.m, p.n), "float32"),
            "bias": tunegen.Spec((p.n,), "float32"),
            "y": tunegen.Spec((p.m, p.n), "float32"),
        }

    def reference(self, p, inputs):
        """What each candidate is checked against, in higher precision."""
        return (inputs["x"].double() + inputs["bias"].double()).relu()
