"""What is computed: ops, their fields, and the problems that give each field a value."""

from tunegen.problems.fields import Field, Flag, OneOf, Size, Value
from tunegen.problems.op import Op, Problem, Spec
from tunegen.problems.scalars import Scalar

__all__ = ["Field", "Flag", "OneOf", "Op", "Problem", "Scalar", "Size", "Spec", "Value"]
