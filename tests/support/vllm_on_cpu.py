"""A platform plugin on which vLLM's GPU wheel runs whole engines on a CPU.

It is vLLM's own CPU platform, with plain torch in the place of the few compiled ops that the wheel lacks.
"""

import os


def plugin():
    return f"{__name__}.Platform"


def __getattr__(name):
    """vLLM's modules cannot be imported until it has asked `plugin` for the platform's name."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    class Platform(CpuPlatform):
        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER  # on x86 it insists on Triton

        @classmethod
        def import_kernels(cls):
            """There are none."""

        @classmethod
        def check_and_update_config(cls, vllm_config):
            compilation = vllm_config.compilation_config
            mode = compilation.mode
            super().check_and_update_config(vllm_config)
            compilation.mode = mode  # as on a GPU: vLLM's own backend, with its cache
            compilation.custom_ops, compilation.compile_sizes = ["none"], []
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # or each rank imports vLLM anew
            vllm_config.parallel_config.worker_cls = "support.vllm_cpu_ops.Worker"

    globals()[name] = Platform
    return Platform
