"""What a model in vLLM is made of. This runs where the model is, which may be another process."""

from typing import Any


class Inspection:
    """vLLM mixes this into its workers. A method is called by name, whereas a function would have to be pickled."""

    def inspect_model(self: Any) -> dict[str, Any]:
        model = self.get_model()
        storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
        return {
            "kernels": sorted(set(filter(None, map(_kernel_of, model.modules())))),
            "weight_bytes": sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()),
        }


def _kernel_of(layer: Any) -> str | None:
    method = getattr(layer, "quant_method", None)
    if type(method).__module__.startswith("tunegen."):
        return "tunegen"
    kernel = getattr(method, "kernel", None) or getattr(getattr(layer, "scheme", None), "kernel", None)
    kind = type(kernel) if kernel else getattr(method, "experts_cls", None)
    return kind.__name__ if kind else None
