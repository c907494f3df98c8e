"""Makes the one name FAEXT serve every kind of layer, where vLLM wants a backend for each."""

from typing import Any, ClassVar

from vllm.v1.attention.backend import AttentionBackend

from ._attention import FaextBackend
from ._mla import FaextMlaBackend
from ._sparse_mla import FaextSparseMlaBackend


class FaextSelector(FaextBackend):
    """vLLM validates a layer against the chosen class, and next asks it for the class to load.

    Only the first call tells the kind of layer, so it leaves the answer for the second.
    """

    _chosen: ClassVar[type[AttentionBackend]] = FaextBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        mla = FaextSparseMlaBackend if layer["use_sparse"] else FaextMlaBackend
        cls._chosen = mla if layer["use_mla"] else FaextBackend
        return cls._chosen.validate_configuration(**layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.full_cls_name()
