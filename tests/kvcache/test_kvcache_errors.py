"""Bad arguments of a cache call, and bad values in its index tensors. Nothing is overwritten."""

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.inference import cached

import flashattn_ext

BF16 = torch.bfloat16
INT32_MAX = 2**31 - 1


def appending(family, queries=2, **options):
    return cached(family, BF16, queries, [70, 33, 50], new=2, rotary=32, **options)


def changed(name, change):
    return lambda call: call.replace(**{name: change(call.options[name])})


def given(**options):
    return lambda call: call.replace(**options)


def caches(change):
    return lambda call: call.on(k=change(call.k), v=change(call.v))


def unpaged(edit):
    return lambda call: edit(call.replace(block_table=None, cache_seqlens=0))


def copy_of_lengths(name, change):
    return lambda call: call.replace(**{name: change(call.q.new_zeros(3, dtype=torch.int32))})


# What is wrong -> how to spoil a paged call, and a pattern for the argument and its value.
BAD_ARGUMENTS = {
    "int64 lengths": (changed("cache_seqlens", torch.Tensor.long), r"^cache_seqlens .*int64"),
    "too few lengths": (changed("cache_seqlens", lambda x: x[:2]), r"^cache_seqlens .*\(2,\)"),
    "lengths elsewhere": (
        changed("cache_seqlens", lambda x: x.to("meta")),
        "^cache_seqlens .*meta",
    ),
    "lengths in a list": (given(cache_seqlens=[1, 2, 3]), r"^cache_seqlens is \[1"),
    "a negative length": (given(cache_seqlens=-2), "^cache_seqlens is -2"),
    "no lengths": (given(cache_seqlens=None), "^cache_seqlens is None"),
    "lengths twice": (copy_of_lengths("seqused_k", lambda x: x), "^cache_seqlens and seqused_k"),
    "int64 table": (changed("block_table", torch.Tensor.long), r"^block_table .*int64"),
    "table of rank 1": (changed("block_table", lambda x: x[0]), r"^block_table .*\(5,\)"),
    "too short a table": (changed("block_table", lambda x: x[:2]), r"^block_table .*\(2, 5\)"),
    "table elsewhere": (changed("block_table", lambda x: x.to("meta")), "^block_table .*meta"),
    "int64 rows": (
        unpaged(copy_of_lengths("cache_batch_idx", torch.Tensor.long)),
        "^cache_batch_idx .*int64",
    ),
    "too few pads": (
        unpaged(copy_of_lengths("cache_leftpad", lambda x: x[:1])),
        r"^cache_leftpad .*\(1,\)",
    ),
    "too few rows": (unpaged(caches(lambda x: x[:2])), r"^k_cache has 2 rows"),
    "caches of another dtype": (caches(torch.Tensor.half), r"^k_cache .*float16"),
    "caches of rank 3": (caches(lambda x: x[0]), r"^k_cache .*\(16, 2, 64\)"),
    "caches that differ": (lambda call: call.on(v=call.v[1:]), r"^v_cache has shape"),
    "expanded caches": (caches(lambda x: x[:1].expand_as(x)), r"^k_cache has strides \(0,"),
    "k without v": (given(v=None), "^v is None"),
    "k of another dtype": (changed("k", torch.Tensor.half), r"^k .*float16"),
    "k with too few heads": (changed("k", lambda x: x[:, :, :1]), r"^k .*\(3, 2, 1, 64\)"),
    "k of head size 60": (changed("k", lambda x: x[..., :60]), r"^k .*\(3, 2, 2, 60\)"),
    "fewer v than k": (changed("v", lambda x: x[:, :1]), r"^v .*\(3, 1, 2, 64\)"),
    "rotary without k and v": (given(k=None, v=None), "^k is None.*rotary"),
    "cos without sin": (given(rotary_sin=None), "^rotary_sin .*None"),
    "tables of rank 1": (changed("rotary_cos", lambda x: x[0]), r"^rotary_cos .*\(16,\)"),
    "packed k without offsets": (changed("k", lambda x: x[0]), r"^k .*cu_seqlens_k_new"),
    "offsets for a dense k": (copy_of_lengths("cu_seqlens_k_new", lambda x: x), "^k .*_k_new"),
    "too many rotary channels": (
        changed("rotary_cos", lambda x: x.repeat(1, 3)),
        r"^rotary_cos .*, 48\)",
    ),
    "tables that differ": (changed("rotary_sin", lambda x: x[:9]), r"^rotary_sin .*\(9, 16\)"),
    "tables of another dtype": (changed("rotary_cos", torch.Tensor.half), "^rotary_cos .*float16"),
    "sinks per KV head": (lambda call: call.replace(sinks=call.q[0, 0, :2, 0]), r"^sinks .*\(2,\)"),
    "out of another shape": (lambda call: call.replace(out=call.q[:1]), r"^out .*\(1, 2, 4, 64\)"),
}

UNPAGED = {"cache_batch_idx": [2, 0, 1], "cache_leftpad": [0, 5, 9]}
PAGED = {"page_size": 16}
BOTH = PAGED | UNPAGED

# What is wrong with sequence 1 -> the layout, the tensor, and the value of its entry or row.
BAD_VALUES = {
    "a negative length": (PAGED, "cache_seqlens", -2),
    "a length past the table": (PAGED, "cache_seqlens", 81),
    "a huge length": (UNPAGED, "cache_seqlens", INT32_MAX),
    "pages of -1": (PAGED, "block_table", -1),
    "pages just past the last": (PAGED, "block_table", "count"),
    "huge pages": (PAGED, "block_table", INT32_MAX),
    "a negative row": (UNPAGED, "cache_batch_idx", -1),
    "a row just past the last": (UNPAGED, "cache_batch_idx", "count"),
    "a negative row of the table": (BOTH, "cache_batch_idx", -1),
    "a row just past the table": (BOTH, "cache_batch_idx", 3),
    "a huge row of the table": (BOTH, "cache_batch_idx", INT32_MAX),
    "negative padding of pages": (BOTH, "cache_leftpad", -1),
    "negative padding": (UNPAGED, "cache_leftpad", -1),
    "padding past the end": (UNPAGED, "cache_leftpad", 60),
}


def spoiled(call, name, value):
    bad = call.options[name].clone()
    bad[1] = len(call.k) if value == "count" else value
    return call.replace(**{name: bad})


def assert_sequence_1_fails(family, good, bad, name):
    """The CPU raises before it writes. A GPU serves the other sequences, and raises later."""
    before, after = good.copy(), good.after_append().copy()
    if not family.on_gpu:
        with pytest.raises(ValueError, match=f"^{name}"):
            bad.run()
        assert_identical(bad.caches(), before.caches())
        return
    family.guards.fill = 0  # NaN must come from the kernels, not from poisoned buffers
    results = bad.run()
    with pytest.raises(ValueError, match=name):
        flashattn_ext.check_errors()
    assert_identical(
        {n: x[1] for n, x in results.items()}, {n: x[1] * torch.nan for n, x in results.items()}
    )
    expected = after.expected()
    for result, x in results.items():
        x[1] = expected[result][1]
    after.assert_accurate(results)

    table, rows = (before.options.get(n) for n in ("block_table", "cache_batch_idx"))
    row = 1 if rows is None else int(rows[1])
    own = [row] if table is None else table[row][table[row] >= 0].cpu()
    wanted = after.caches()
    for cache, x in wanted.items():
        x[own] = before.caches()[cache][own]
    assert_identical(bad.caches(), wanted)


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_a_bad_argument_is_named_and_nothing_is_written(family, fault):
    spoil, pattern = BAD_ARGUMENTS[fault]
    call = appending(family, page_size=16)
    before, bad = call.copy().caches(), spoil(call)
    with pytest.raises(ValueError, match=pattern) as error:
        bad.function(*bad.qkv, **bad.options)
    assert ". " in str(error.value), "a second sentence should say what to do"
    assert_identical(call.caches(), before)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [({"dropout_p": 0.1}, r"^dropout_p is 0\.1"), ({"seqused_k": None}, "^seqused_k is None")],
    ids=["dropout", "no lengths"],
)
def test_a_bad_paged_varlen_call(family, change, pattern):
    with pytest.raises(ValueError, match=pattern):
        cached(family, BF16, [1, 3], [9, 9], page_size=16).replace(**change).run()


@pytest.mark.memcheck
@pytest.mark.sweep(fault=BAD_VALUES, queries=(2, 40), append=(False, True))
@pytest.mark.simulated
def test_a_bad_value(family, fault, queries, append):
    layout, name, value = BAD_VALUES[fault]
    if append:
        call = appending(family, queries, **layout)
    else:
        call = cached(family, BF16, queries, [70, 33, 50], **layout)
    assert_sequence_1_fails(family, call, spoiled(call, name, value), name)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", [PAGED, UNPAGED], ids=["paged", "unpaged"])
@pytest.mark.simulated
def test_an_append_to_a_full_cache(family, layout):
    """There is room for one of the two new tokens."""
    call = appending(family, **layout)
    slots = 80 if layout is PAGED else call.k.shape[1]
    assert_sequence_1_fails(
        family, call, spoiled(call, "cache_seqlens", slots - 1), "cache_seqlens"
    )


@pytest.mark.memcheck
@pytest.mark.parametrize(("queries", "new"), [(1, 3), (3, 1)], ids=["of a key", "of a query"])
def test_a_position_past_the_rotary_tables(family, queries, new):
    call = cached(family, BF16, queries, [9, 70, 50], new=new, rotary=32, causal=True, **PAGED)
    short = {name: call.options[name][:72] for name in ("rotary_cos", "rotary_sin")}
    assert_sequence_1_fails(family, call, call.replace(**short), "rotary_cos")


@pytest.mark.families("tiled")
def test_a_bad_page_among_the_old_keys_stops_the_append(family):
    call = appending(family, **PAGED)
    call.options["block_table"][1, 0] = -7
    before = call.copy().caches()
    with pytest.raises(ValueError, match=r"^block_table\[1, 0\] is -7"):
        call.run()
    assert_identical(call.caches(), before)


@pytest.mark.gpu_families
@pytest.mark.sweep(queries=(1, 9, 150), column=(0, 9, 18), num_splits=(0, 1))
@pytest.mark.simulated
def test_one_bad_page_gives_nan_in_the_rows_that_see_it(family, queries, column, num_splits):
    options = {"causal": True, "num_splits": num_splits}
    call = cached(family, BF16, [1, queries, 40], [70, 300, 90], **PAGED, **options)
    expected = call.check()["out"]
    family.guards.fill = 0
    call.options["block_table"][1, column] = -1
    out = call.run()["out"]
    with pytest.raises(ValueError, match="block_table"):
        flashattn_ext.check_errors()
    seeing = min(queries, 300 - 16 * column)
    assert_equal(out[1 + queries - seeing : 1 + queries], torch.nan, "out")
    for others in (slice(1), slice(1 + queries, None)):
        assert_equal(out[others], expected[others], "out")


@pytest.mark.gpu_families
@pytest.mark.simulated
@pytest.mark.parametrize("queries", [32, 64])
def test_every_key_of_a_bad_page_is_nan(family, queries):
    """Under this window, most rows that see the page do not see its first key."""
    call = cached(family, BF16, queries, [64], **PAGED, causal=True, window_size=(3, 0))
    family.guards.fill = 0
    call.options["block_table"][0, 2] = -1
    lse = call.run()["lse"]
    with pytest.raises(ValueError, match="block_table"):
        flashattn_ext.check_errors()
    assert_equal(lse[..., -32:-13], torch.nan, "lse")
