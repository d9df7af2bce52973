"""Lets SGLang import, on a CPU, the GPU packages that it does not call there.

Calling one raises.
"""

import sys
import types
from importlib.machinery import ModuleSpec

ABSENT = ("torchvision.", "sgl_kernel.", "sglang.srt.multimodal.exact_gpu_image_preprocess.")


def anything(_, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Unusable(name, (), {})


class Unusable(type):
    __getattr__ = anything

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{cls.__name__} needs a GPU package")


class AbsentModule(types.ModuleType):
    __getattr__ = anything


class Importer:
    def find_spec(self, name, path, target=None):
        # A caller of `find_spec` only asks whether the package is installed, and it is not.
        only_asking = sys._getframe(2).f_code.co_name == "find_spec"
        return (
            ModuleSpec(name, self, is_package=True)
            if f"{name}.".startswith(ABSENT) and not only_asking
            else None
        )

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Importer())
