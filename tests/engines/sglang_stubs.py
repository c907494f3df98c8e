"""Lets SGLang be imported without the packages that no test calls into."""

import importlib.abc
import importlib.machinery
import sys
import types
from traceback import walk_stack

import torch

# SGLang's FlashAttention libraries are not here, so any attempt to import one fails.
ABSENT = {
    *("sgl_kernel", "compressed_tensors", "gguf"),  # compiled kernels, and quantised weights
    *("aiohttp", "fastapi", "openai", "requests", "starlette", "urllib3", "uvicorn"),  # HTTP
    *("jsonschema", "partial_json_parser", "referencing", "xgrammar"),  # structured output
    *("sentencepiece", "torchvision"),  # the processing of images and text
    *("IPython", "dill"),
}
_GEMMA4_OPERATORS = (
    *("gemma_qkv_rmsnorm", "gemma_rmsnorm_residual_scalar", "gemma_dual_rmsnorm_residual_scalar"),
    *("gemma4_fused_routing", "gemma_routing_post_topk"),
)


class _Name(type):
    """Anything in an absent package. It can be a base class or an annotation, but cannot run."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _name(f"{cls.__name__}.{name}")

    def __call__(cls, *args, **kwargs):
        # SGLang makes some constants as it is imported, for code that the tests do not reach.
        if not any(frame.f_code.co_name == "exec_module" for frame, _ in walk_stack(None)):
            raise NotImplementedError(f"The tests do not install {cls.__name__}.")
        return cls


def _name(name):
    members = {
        "__init_subclass__": classmethod(lambda *_, **__: None),
        "__get_pydantic_core_schema__": classmethod(lambda *_: {"type": "any"}),
    }
    return _Name(name, (), members)


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _name(f"{self.__name__}.{name}")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def install():
    # transformers must find out which packages are really there before the stubs can mislead it.
    from transformers.utils import import_utils

    import_utils.is_torchvision_available()
    import_utils.is_sentencepiece_available()
    sys.meta_path.append(_Importer())
    needs_torchvision = "sglang.srt.multimodal.exact_gpu_image_preprocess"
    sys.modules[needs_torchvision] = _Module(needs_torchvision)
    # On the CPU, Gemma 4's module looks these operators up as it is imported.
    for name in _GEMMA4_OPERATORS:
        setattr(torch.ops.sgl_kernel, f"{name}_cpu", _name(name))
