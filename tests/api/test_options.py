"""An option is declared once, and reaches every layer: signatures, ops, backward, the binding."""

import inspect

import pytest
import torch
from support.accuracy import assert_identical
from support.build import built_capabilities, needs_build
from support.inference import cached

import flashattn_ext as fae
from flashattn_ext import _backends
from flashattn_ext._backends.cuda import extension
from flashattn_ext._core.problem import ROLES, Options, Problem, Role
from flashattn_ext._pytorch import autograd, ops

BF16 = torch.bfloat16

TAKE_ALL_OPTIONS = [
    *(name for name in fae.__all__ if name.startswith("flash_attn_")),
    "attention_forward",
    "explain",
]


@pytest.mark.parametrize("name", TAKE_ALL_OPTIONS)
def test_a_signature_lists_every_option(name):
    parameters = inspect.signature(getattr(fae, name)).parameters
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
    for option in Options.__annotations__:
        assert parameters[option].default is Problem._field_defaults[option]


def test_every_option_is_documented():
    lines = [line.strip() for line in fae.flash_attn_func.__doc__.splitlines()]
    assert set(Options.__annotations__) <= {line.partition(":")[0] for line in lines}


@pytest.mark.parametrize("keyword", ["sink", "cu_seqlens_q", "kv_cache", "rng_state", "options"])
def test_an_unknown_keyword_raises(keyword):
    x = torch.ones(1, 4, 1, 8)
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        fae.flash_attn_func(x, x, x, **{keyword: None})


@pytest.mark.parametrize("keyword", ["fp8", "q_descale"])
def test_backward_takes_no_option_that_is_forward_only(keyword):
    x, lse = torch.ones(1, 4, 1, 8), torch.ones(1, 1, 4)
    assert keyword not in inspect.signature(fae.attention_backward).parameters
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        fae.attention_backward(x, x, x, x, x, lse, **{keyword: None})


class TestEveryFieldReachesBackward:
    """No valid call sets all the fields, so the backends are replaced by ones that only look."""

    @pytest.fixture
    def problem(self, monkeypatch):
        """Each field has a value of its own, other than its default."""
        monkeypatch.setattr(autograd, "check_differentiable", lambda problem: None)
        kinds = {bool: bool, int: int, float: float, int | None: int, float | None: float}
        fields = {}
        for number, (name, role) in enumerate(ROLES.items(), start=1):
            if role is Role.SCALAR:
                fields[name] = kinds[Problem.__annotations__[name]](number)
            else:
                tensor = torch.full((2,), float(number))
                fields[name] = tensor.requires_grad_(role is Role.DIFFERENTIABLE)
        return Problem(**fields)

    @pytest.fixture
    def seen(self, monkeypatch):
        """The problems that backward gets. Each gradient is minus its tensor."""
        problems = []

        def backward(inputs, problem, *_):
            problems.append(problem)
            others = reversed(problem.optional_differentiable.items())
            return [-x for x in inputs], {name: -x for name, x in others}

        monkeypatch.setattr(_backends, "forward", lambda problem: (torch.ones(2), torch.ones(2)))
        monkeypatch.setattr(_backends, "backward", backward)
        return problems

    @pytest.mark.parametrize("backward_is_op", [False, True])
    @pytest.mark.parametrize("forward_is_op", [False, True])
    def test_with_its_value(self, problem, seen, forward_is_op, backward_is_op):
        inputs = problem[:3]
        if forward_is_op:
            out, _ = ops.forward(*ops.arguments(inputs, problem))
        else:
            out, _ = autograd.forward_with_autograd(inputs, problem.option_tensors, problem, True)
        leaves = [getattr(problem, n) for n, role in ROLES.items() if role is Role.DIFFERENTIABLE]
        grads = torch.autograd.grad(out.sum(), leaves, create_graph=backward_is_op)

        (received,) = seen
        for name, sent, got in zip(Problem._fields, problem, received, strict=True):
            assert torch.equal(got, sent) if torch.is_tensor(sent) else got == sent, name
        assert [grad.tolist() for grad in grads] == [(-leaf).tolist() for leaf in leaves]


@needs_build
class TestTheBinding:
    FIELDS = tuple((name, role.value) for name, role in ROLES.items())

    @pytest.mark.parametrize(
        ("fields", "finding"),
        [
            ([*FIELDS, ("unheard_of", "tensor")], "it has no tensor field unheard_of"),
            (FIELDS[1:], "Problem has no field q"),
            ([("q", "tensor"), *FIELDS[1:]], "it has no tensor field q"),
        ],
        ids=["added", "removed", "another role"],
    )
    def test_refuses_fields_that_are_not_its_own(self, fields, finding):
        with pytest.raises(RuntimeError, match=finding):
            extension.load().use_problem_fields(fields)

    @pytest.mark.parametrize("option", [{"batch_invariant": True}, {"num_splits": 1}], ids=str)
    def test_an_option_of_forward_leaves_the_backward_plan_alone(self, monkeypatch, option):
        monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
        x = torch.empty(64, dtype=BF16).expand(2, 1000, 4, 64)
        gpu = {"compute_capability": built_capabilities()[0]}
        plain = fae.explain(x, x, x, **gpu)
        assert fae.explain(x, x, x, **gpu, **option).backward == plain.backward is not None


class TestVarlenQueriesOverACache:
    def test_match_the_varlen_function(self, family):
        call = cached(family, BF16, [40, 1], [70, 47], page_size=16, causal=True)
        options = dict(call.options)
        options["cache_seqlens"] = options.pop("seqused_k")
        out, lse = fae.flash_attn_with_kvcache(*call.qkv, return_lse=True, **options)
        assert_identical({"out": out, "lse": lse}, call.check())
