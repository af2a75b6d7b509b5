"""Lets SGLang's CUDA wheel import on a CPU. Python runs this in each of its processes."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class MissingKernels(ModuleType):
    """A module of compiled kernels. Each can be imported, and raises when it is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} needs a GPU")

        return missing


class KernelFinder:
    def find_spec(self, name, path=None, target=None):
        # SGLang has a fallback of its own for `scalar_type`.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MissingKernels(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(KernelFinder())
# torchvision's compiled operators do not load beside a CPU torch, and no text model needs them.
sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")
