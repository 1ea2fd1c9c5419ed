"""The sizes of a layer of experts, as it is packed. This module does not load torch."""

from dataclasses import dataclass

from tunegen.problems import Spec
from tunegen.weights.formats import TILE_COLUMNS, Layout

PRODUCTS = ("up", "down")


@dataclass(frozen=True)
class ExpertsLayout:
    """Each expert has two matrices. In a tile of `up`, eight rows of the gate are followed by their eight up rows."""

    experts: int
    hidden: int
    intermediate: int
    gated: bool
    format: str
    group_size: int
    zero_point: bool
    scale_type: str

    @property
    def inner(self) -> int:
        """The width of the activations: whole tiles of `down`, filled out with zeros."""
        return -(-self.intermediate // TILE_COLUMNS) * TILE_COLUMNS

    def matrix(self, product: str) -> Layout:
        n, k = (self.inner * (1 + self.gated), self.hidden) if product == "up" else (self.hidden, self.intermediate)
        return Layout(n, k, self.format, self.group_size, self.zero_point, self.scale_type)

    def tensors(self, reordered: bool) -> dict[str, Spec]:
        """Only `up` can have an order: that of `down` is in the rows of `up`."""
        stacks = {
            f"{product}_{name}": Spec((self.experts, *shape), dtype)
            for product in PRODUCTS
            for name, (shape, dtype) in self.matrix(product).tensors(reordered=False).items()
        }
        return stacks | ({"order": Spec((self.experts, self.hidden), "int32")} if reordered else {})

    def biases(self, dtype: str) -> dict[str, Spec]:
        return {f"{product}_bias": Spec((self.experts, self.matrix(product).n), dtype) for product in PRODUCTS}
