"""The specification of KV caches, rotary and descales, with no code from the package."""

import torch

from support import reference

E4M3 = torch.float8_e4m3fn
BLOCK = 128
UNUSED = -1  # the length of a row that only pads the batch

# The options that say where tokens lie and how they are stored, which attention itself never sees.
OPTIONS = (
    *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"),
    *("cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table"),
    *("q_descale", "k_descale", "v_descale"),
)


def places(cache, options, b, begin, end):
    """The index of sequence b's slots from `begin` up to `end`."""
    slots = torch.arange(begin, end, device=cache.device)
    row = _entry(options.get("cache_batch_idx"), b, default=b)
    if (table := options.get("block_table")) is not None:
        return table[row, slots // cache.shape[1]], slots % cache.shape[1]
    return row, slots


def sequences(q, k, v, options):
    """Each sequence's span of q, and the true values of its q, k and v as (1, N, heads, d)."""
    get = options.get
    is_cache = "cache_seqlens" in options or "block_table" in options
    key_spans = None if is_cache else reference.spans(k, get("cu_seqlens_k"), get("seqused_k"))
    for b, rows in enumerate(reference.spans(q, get("cu_seqlens_q"), get("seqused_q"))):
        if is_cache:
            slots = k.shape[1] * (get("block_table").shape[1] if "block_table" in options else 1)
            end = _entry(get("cache_seqlens", get("seqused_k")), b, default=slots)
            begin = _entry(get("cache_leftpad"), b, default=0)
            keys = (0, slice(0)) if end == UNUSED else places(k, options, b, begin, end)
        else:
            keys = _index(k, key_spans[b])
        yield (
            rows,
            _true_values(q, _index(q, rows), get("q_descale"), b),
            _true_values(k, keys, get("k_descale"), b),
            _true_values(v, keys, get("v_descale"), b),
        )


def append(q, k_cache, v_cache, /, k, v, rotary_cos=None, rotary_sin=None, **options):
    """Writes to the caches. Returns q and the options of a call that attends without appending."""
    interleaved = options.pop("rotary_interleaved", True)
    window = options.get("window_size", (-1, -1))
    advances = options.get("causal") or options.get("attention_chunk") or max(window) >= 0
    spans_q = reference.spans(q, options.get("cu_seqlens_q"))
    spans_k = reference.spans(k, options.pop("cu_seqlens_k_new", None))
    q, ends = q.clone(), torch.full((len(spans_q),), UNUSED, dtype=torch.int32)
    for b, (span_q, span_k) in enumerate(zip(spans_q, spans_k, strict=True)):
        end = _entry(options["cache_seqlens"], b)
        if end == UNUSED:
            continue
        queries, keys, values = q[_index(q, span_q)], k[_index(k, span_k)], v[_index(v, span_k)]
        used = _entry(options.get("seqused_q"), b) if len(keys) == len(queries) else None
        queries, count = queries[:used], len(keys[:used])
        ends[b] = end + count
        tokens = {"k": keys[:used].float(), "v": values[:used].float()}
        if rotary_cos is not None:
            at_k = end + torch.arange(count)
            at_q = end + torch.arange(len(queries)) * bool(advances)
            tokens["k"] = rotate(tokens["k"], rotary_cos[at_k], rotary_sin[at_k], interleaved)
            queries[:] = rotate(queries.float(), rotary_cos[at_q], rotary_sin[at_q], interleaved)
        length = end - _entry(options.get("cache_leftpad"), b, default=0)
        for (name, x), cache in zip(tokens.items(), (k_cache, v_cache), strict=True):
            if cache.dtype == E4M3:
                x = x / _descales(cache, options.get(f"{name}_descale"), b, length, length + count)
                x = x.clamp(-448, 448)
            _bits(cache)[places(cache, options, b, end, end + count)] = _bits(x.to(cache.dtype))
    return q, options | {"cache_seqlens": ends}


def rotate(x, cos, sin, interleaved):
    """x is (N, heads, d), and the tables (N, r / 2)."""
    m = torch.arange(cos.shape[1])
    first, second = (2 * m, 2 * m + 1) if interleaved else (m, m + len(m))
    cos, sin = cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def _true_values(stored, index, descale, b):
    tokens = _bits(stored)[index].view(stored.dtype).double()
    return (tokens * _descales(stored, descale, b, 0, len(tokens)))[None]


def _descales(stored, descale, b, begin, end):
    """Those of sequence b's tokens from `begin` up to `end`, to broadcast as (N, heads, 1)."""
    if descale is None or stored.dtype != E4M3:
        return 1
    if descale.numel() == 1:
        return descale.reshape(())
    if descale.ndim == 2:
        return descale[b].repeat_interleave(stored.shape[-2] // descale.shape[1])[:, None]
    return descale[b].repeat_interleave(BLOCK, dim=1).T[begin:end, :, None]


def _index(x, span):
    return span.tokens if x.ndim == 3 else (span.batch.start, span.tokens)


def _entry(values, b, default=None):
    if values is None:
        return default
    return values if isinstance(values, int) else int(values[b])


def _bits(x):
    return x.view(torch.uint8) if x.dtype == E4M3 else x
