"""A random layer of experts, and what it should give."""

import functools

import torch
from torch.nn import functional

import tunegen
from tunegen.weights.weight import pack

ACTIVATIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu2": lambda gate, up: functional.relu(up) ** 2,
    "gpt_oss": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def route(tokens, experts, top_k, device):
    shares, ids = torch.randn(tokens, experts, device=device).softmax(1).topk(top_k)
    return ids, shares


def constant_weight(value, device):
    codes = torch.full((64, 64), 9, dtype=torch.uint8, device=device)
    return pack("int4", 64, codes, torch.full((64, 1), value, dtype=torch.bfloat16, device=device))


def assert_close(y, expected):
    errors = (y.double() - expected.double()).norm(dim=1)
    assert (errors <= 0.015 * expected.double().norm(dim=1)).all(), errors.max()


class Layer:
    def __init__(
        self,
        device,
        experts=8,
        hidden=512,
        intermediate=256,
        activation="silu",
        limit=None,
        gated=True,
        bias=False,
        reordered=False,
        dtype=torch.bfloat16,
        **rounding,
    ):
        self.device, self.activation, self.limit, self.dtype = device, activation, limit, dtype

        def weight(n, k, order):
            w = tunegen.quantize((torch.randn(n, k, device=device) / k**0.5).to(dtype), **rounding)
            return pack(w.layout.format, w.layout.group_size, *w.unpack()[:4], order) if reordered else w

        orders = [torch.randperm(hidden, device=device) for _ in range(experts)]
        self.gate = [weight(intermediate, hidden, order) for order in orders] if gated else None
        self.up = [weight(intermediate, hidden, order) for order in orders]
        self.down = [weight(hidden, intermediate, torch.randperm(intermediate, device=device)) for _ in orders]
        widths = {"gate_bias": intermediate * gated, "up_bias": intermediate, "down_bias": hidden} if bias else {}
        self.biases = {name: torch.randn(experts, n, device=device).to(dtype) / 4 for name, n in widths.items() if n}

    @functools.cached_property
    def module(self):
        return tunegen.Experts(self.gate, self.up, self.down, self.activation, self.limit, **self.biases)

    def inputs(self, tokens, top_k=2):
        x = torch.randn(tokens, self.up[0].shape[1], device=self.device, dtype=self.dtype)
        return x, *route(tokens, len(self.up), top_k, self.device)

    def reference(self, x, ids, shares):
        def product(name, expert, rows):
            bias = self.biases[f"{name}_bias"][expert] if self.biases else 0
            return rows @ getattr(self, name)[expert].dequantize().double().T + bias

        y, limit = torch.zeros_like(x, dtype=torch.float64), self.limit or torch.inf
        for expert in set(ids.flatten().tolist()) & set(range(len(self.up))):
            tokens, slots = (ids == expert).nonzero().T
            rows = x[tokens].double()
            gate = self.gate and product("gate", expert, rows).clamp(max=limit)
            activations = ACTIVATIONS[self.activation](gate, product("up", expert, rows).clamp(-limit, limit))
            y = y.index_add(0, tokens, shares[tokens, slots, None] * product("down", expert, activations))
        return y

    def check(self, x, ids, shares):
        assert_close(self.module(x, ids, shares), self.reference(x, ids, shares))
