"""tunegen turns a matrix shape into the fastest correct CUDA kernel for the GPU at hand, and serves it."""

import importlib.util
from typing import TYPE_CHECKING, Any

from tunegen.errors import TunegenError
from tunegen.winners.catalog import load_folder, lookup, use_table

if TYPE_CHECKING:
    from tunegen.checkpoints import load_weight as load_weight
    from tunegen.experts.module import Experts as Experts
    from tunegen.exports import export as export
    from tunegen.models.conversion import quantize_model as quantize_model
    from tunegen.models.layer import Linear as Linear
    from tunegen.models.loading import load_model as load_model
    from tunegen.models.warming import warm as warm
    from tunegen.problems import Flag as Flag
    from tunegen.problems import OneOf as OneOf
    from tunegen.problems import Op as Op
    from tunegen.problems import Scalar as Scalar
    from tunegen.problems import Size as Size
    from tunegen.problems import Spec as Spec
    from tunegen.runtime.calls import run as run
    from tunegen.runtime.gemv import nvfp4_gemv as nvfp4_gemv
    from tunegen.runtime.linear import linear as linear
    from tunegen.runtime.mm import mm as mm
    from tunegen.tuning.api import tune as tune
    from tunegen.weights.rounding import quantize as quantize
    from tunegen.weights.weight import Weight as Weight

__version__ = "0.1.0"

# These are imported on first use, so that reading a table does not load torch, nor serving optuna.
_MODULES = {
    "Experts": "experts.module",
    "Flag": "problems",
    "Linear": "models.layer",
    "OneOf": "problems",
    "Op": "problems",
    "Scalar": "problems",
    "Size": "problems",
    "Spec": "problems",
    "TunegenConfig": "models.quantizer",
    "Weight": "weights.weight",
    "export": "exports",
    "linear": "runtime.linear",
    "load_model": "models.loading",
    "load_weight": "checkpoints",
    "mm": "runtime.mm",
    "nvfp4_gemv": "runtime.gemv",
    "quantize": "weights.rounding",
    "quantize_model": "models.conversion",
    "run": "runtime.calls",
    "tune": "tuning.api",
    "warm": "models.warming",
}

__all__ = ["TunegenError", "load_folder", "lookup", "use_table", *_MODULES]
if not importlib.util.find_spec("transformers"):  # an extra, without which `import *` must still work
    __all__.remove("TunegenConfig")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tunegen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tunegen.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
