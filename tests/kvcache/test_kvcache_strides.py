"""A cache is read and written where it lies, whatever its strides. It is never copied."""

import pytest
import torch
from support.accuracy import assert_identical
from support.inference import cached
from support.strides import ALIGNED, UNALIGNED, restride

BF16 = torch.bfloat16

each_kernel = pytest.mark.parametrize("queries", [2, 70], ids=["decode", "prefill"])


def step(family, queries, page_size=16, **options):
    options |= {"new": 2, "rotary": 32, "causal": True, "page_size": page_size}
    return cached(family, BF16, queries, [150, 79], **options)


@pytest.mark.sweep(arrangement=ALIGNED, queries=(2, 70), page_size=(None, 1, 16, 256))
def test_aligned_caches(family, arrangement, queries, page_size):
    """`transposed` gives head-major pages."""
    call = step(family, queries, page_size)
    call.on(
        k=restride(family, call.k, arrangement), v=restride(family, call.v, arrangement)
    ).check()


@pytest.mark.simulated(sm_count=8)
@pytest.mark.families("sm90")
@pytest.mark.parametrize("arrangement", ALIGNED)
@pytest.mark.parametrize("page_size", [None, 12])
def test_the_head_start_of_decode_stays_inside_the_cache(family, arrangement, page_size):
    """The simulator checks each prefetch. With this capacity they heed the lengths."""
    call = cached(family, BF16, 1, [0, 130], d=64, page_size=page_size, spare=1700)
    call.on(
        k=restride(family, call.k, arrangement), v=restride(family, call.v, arrangement)
    ).check()


@each_kernel
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize("e4m3", ["", "kv"], ids=["bf16", "e4m3"])
def test_k_and_v_as_views_of_one_buffer(family, queries, axis, e4m3):
    call = step(family, queries, e4m3=e4m3)
    pool = torch.stack([x.view(torch.uint8) for x in (call.k, call.v)], dim=axis)
    k, v = family.guards.copy(pool).view(call.k.dtype).unbind(axis)
    call.on(k=k, v=v).check()


@pytest.mark.sweep(name=("k", "v"), arrangement=UNALIGNED)
def test_an_unaligned_cache_is_updated_in_place_or_refused(family, name, arrangement):
    call = step(family, 2)
    call = call.on(**{name: restride(family, getattr(call, name), arrangement)})
    if not family.on_gpu:
        call.check()
        return
    before = call.copy().caches()
    with pytest.raises(ValueError, match=f"^{name}_cache .*never copied"):
        call.run()
    assert_identical(call.caches(), before)


def test_a_head_size_that_would_need_padding(family):
    call = step(family, 2, d=59)
    if not family.on_gpu:
        call.check()
        return
    with pytest.raises(ValueError, match=r"^k_cache .*59.*never copied"):
        call.run()


@pytest.mark.sweep(name=("q", "k", "v", "out"), arrangement=ALIGNED + UNALIGNED)
def test_the_other_tensors(family, name, arrangement):
    call = step(family, 2)
    if name == "q":
        call.on(q=restride(family, call.q, arrangement)).check()
    elif name == "out":
        out = restride(family, call.q, arrangement)
        expected = call.check()["out"]
        assert call.function(*call.qkv, out=out, **call.options) is out
        assert_identical({"out": out}, {"out": expected})
    else:
        call.replace(**{name: restride(family, call.options[name], arrangement)}).check()


@each_kernel
@pytest.mark.parametrize("paged", [False, True], ids=["unpaged", "paged"])
def test_index_tensors_and_tables_with_gaps(family, queries, paged):
    unpaged = {"page_size": None, "cache_batch_idx": [2, 0], "cache_leftpad": [3, 9]}
    call = step(family, queries, **{} if paged else unpaged)
    for name, x in call.options.items():
        if torch.is_tensor(x) and x.ndim <= 2:
            call.options[name] = family.empty((*x.shape, 3), x.dtype)[..., 1].copy_(x)
    call.check()


@each_kernel
def test_a_table_that_is_a_slice_of_columns(family, queries):
    call = step(family, queries)
    table = call.options["block_table"]
    wider = family.empty((2, table.shape[1] + 8), torch.int32)
    call.replace(block_table=wider[:, 3:-5].copy_(table)).check()


@each_kernel
def test_sequences_may_share_an_expanded_cache(family, queries):
    call = cached(family, BF16, queries, [150, 79, 0], causal=True)
    call.on(k=call.k[:1].expand_as(call.k), v=call.v[:1].expand_as(call.v)).check()


@pytest.mark.big
@pytest.mark.gpu_families
@pytest.mark.sweep(axis=(0, 1, 2), queries=(2, 70), page_size=(None, 16))
def test_a_small_cache_with_offsets_past_2_31(family, axis, queries, page_size):
    call = step(family, queries, page_size)
    shape, strides, size = call.k.shape, list(call.k.stride()), call.k.numel()
    # Twice 2^31 in all, so that the slots in use pass it too.
    strides[axis] = (2**32 // (shape[axis] - 1) // 8 + size) * 8
    buffer = family.empty((strides[axis] * (shape[axis] - 1) + 2 * size,), BF16)
    k, v = (buffer[i * size :].as_strided(shape, strides) for i in range(2))
    call.on(k=k.copy_(call.k), v=v.copy_(call.v)).check()


@pytest.mark.big
@pytest.mark.gpu_families
def test_more_sequences_than_a_grid_s_y_allows(family):
    call = cached(family, BF16, 1, [20] * 4, page_size=16, kv_heads=1)
    copies = 20000
    options = {name: x.repeat(copies, *[1] * (x.ndim - 1)) for name, x in call.options.items()}
    results = call.on(q=call.q.repeat(copies, 1, 1, 1)).replace(**options).run()
    assert not results["out"].amax().isnan()
    for end in (slice(4), slice(-4, None)):
        call.assert_accurate({name: x[end] for name, x in results.items()})
