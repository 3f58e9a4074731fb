"""`flash_attn_with_kvcache`, and `block_table` in the packed forms."""

import pytest
import torch
from harness import peak_mib, runs_kernel, uses_matrix_units, vulkan
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_accurate, check, moved, random, varlen_definition
from test_properties import DTYPES, LENGTHS, WIDTHS
from test_varlen import offsets

from flash_ext import _C, flash_attn, reference
from flash_ext.errors import ArgumentError
from flash_ext.flash_attn import flash_attn_with_kvcache as with_kvcache


def paged(sequences, size, room=0):
    """Shuffled pages of `(tokens, ...)` tensors, with NaN wherever no token lies, and a table."""
    counts = [-(-(len(tokens) + room) // size) for tokens in sequences]
    order = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(3))
    cache = sequences[0].new_full((len(order), size, *sequences[0].shape[1:]), torch.nan)
    table = torch.full((len(sequences), max(counts) + 1), -7, dtype=torch.int32)
    for row, tokens, pages in zip(table, sequences, order[1:].split(counts), strict=True):
        row[: len(pages)] = pages
        at = torch.arange(len(tokens))
        cache[pages[at // size], at % size] = tokens
    return cache, table


def compare(device, ours, query, keys, values, lengths, **options):
    """`ours` is the packed result and logsumexp, and `lengths` are those of the queries."""
    cuts = offsets(lengths), offsets([len(k) for k in keys])
    options.update(enable_gqa=True, align="bottom_right", return_lse=True)
    exact, math = (
        varlen_definition(
            *(t.to(dtype) for t in (query, torch.cat(keys), torch.cat(values))), *cuts, **options
        )
        for dtype in (torch.float64, torch.float32)
    )
    factors = query.dtype if uses_matrix_units(device, query.dtype) else None
    for n, label in enumerate(("out", "lse")):
        rounded = None if query.dtype == torch.float64 else math[n]
        assert_accurate(label, ours[n].cpu(), exact[n], rounded, 1.0, factors=factors)


def draw_options(draw, sequences, heads):
    """flash-attn's, and ours."""
    torch.set_num_threads(draw(st.sampled_from([1, 2, 5])))
    causal, softcap = draw(st.booleans()), draw(st.sampled_from([0.0, 0.0, 2.0]))
    window = draw(st.tuples(*[st.just(-1) | st.integers(0, 100)] * 2))
    slopes = draw(st.sampled_from([None, None, (heads,), (sequences, heads)]))
    slopes = slopes and torch.rand(slopes) / 16
    theirs = {"causal": causal, "softcap": softcap, "window_size": window, "alibi_slopes": slopes}
    window = [None if side < 0 else side for side in window]
    ours = {"is_causal": causal, "softcap": softcap or None, "window": window}
    return theirs, {**ours, "alibi_slopes": None if slopes is None else slopes.double()}


def on(device, options):
    return {k: moved(v, device) if torch.is_tensor(v) else v for k, v in options.items()}


PAGE_SIZES = st.sampled_from([1, 3, 16, 50, 256])


@given(data=st.data())
def test_random_paged_caches(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    dtype, width, value_width, size = draw(DTYPES), draw(WIDTHS), draw(WIDTHS), draw(PAGE_SIZES)
    filled, group = draw(st.lists(LENGTHS, min_size=1, max_size=4)), draw(st.integers(1, 5))
    batch, tokens = len(filled), draw(st.sampled_from([1, 1, 1, 2, 5, 40]))
    added = draw(st.sampled_from([0, tokens]))
    q = torch.randn(batch, tokens, 2 * group, width).to(dtype)
    keys, values = (
        [torch.randn(n + added, 2, w).to(dtype) for n in filled] for w in (width, value_width)
    )
    (k_cache, table), (v_cache, _) = (
        paged([t[:n] for t, n in zip(whole, filled, strict=True)], size, added)
        for whole in (keys, values)
    )
    if draw(st.booleans()):  # heads before tokens
        k_cache, v_cache = (
            c.transpose(1, 2).contiguous().transpose(1, 2) for c in (k_cache, v_cache)
        )
    theirs, ours = draw_options(draw, batch, 2 * group)
    theirs.update(q=q, k_cache=k_cache, v_cache=v_cache, block_table=table)
    if added:
        theirs["k"], theirs["v"] = (torch.stack([t[-added:] for t in w]) for w in (keys, values))
    theirs = on(backend, {**theirs, "cache_seqlens": torch.tensor(filled, dtype=torch.int32)})

    out, lse = with_kvcache(**theirs, return_softmax_lse=True)
    packed = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    compare(backend, packed, q.flatten(0, 1), keys, values, [tokens] * batch, **ours)
    for name, whole in (("k_cache", keys), ("v_cache", values)):
        expected = paged(whole, size)[0]
        torch.testing.assert_close(theirs[name].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@given(data=st.data())
def test_random_packed_queries_over_pages(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    dtype, width, size, group = (
        draw(DTYPES),
        draw(WIDTHS),
        draw(PAGE_SIZES),
        draw(st.integers(1, 3)),
    )
    of_q, of_k = zip(
        *draw(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3)), strict=True
    )
    q = torch.randn(sum(of_q), 2 * group, width).to(dtype)
    both = [torch.randn(n, 2, 2, width).to(dtype) for n in of_k]
    kv, table = paged(both, size)
    theirs, ours = draw_options(draw, len(of_q), 2 * group)
    theirs.update(q=q, kv=kv, block_table=table, max_seqlen_q=max(of_q), max_seqlen_k=max(of_k))
    theirs.update(cu_seqlens_q=offsets(of_q), cu_seqlens_k=offsets(of_k), return_attn_probs=True)
    result = flash_attn.flash_attn_varlen_kvpacked_func(**on(backend, theirs))
    compare(backend, result, q, [t[:, 0] for t in both], [t[:, 1] for t in both], of_q, **ours)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("key_heads", "group", "tokens"), [(6, 1, 1), (4, 4, 1), (2, 3, 5), (22, 1, 2)]
)
@pytest.mark.parametrize("size", [1, 16, 4000])
def test_heads_take_turns_at_a_large_cache(threads, key_heads, group, tokens, size):
    torch.set_num_threads(threads)
    filled = [4000, 0, 333]
    q = torch.randn(3, tokens, key_heads * group, 64)
    keys, values = ([torch.randn(n, key_heads, 64) for n in filled] for _ in range(2))
    (k_cache, table), (v_cache, _) = paged(keys, size), paged(values, size)
    given = {"cache_seqlens": torch.tensor(filled), "block_table": table, "causal": True}
    before = _C.bundled_calls()
    out, lse = with_kvcache(q, k_cache, v_cache, **given, return_softmax_lse=True)
    assert _C.bundled_calls() > before
    packed = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    compare(q.device, packed, q.flatten(0, 1), keys, values, [tokens] * 3, is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_they_do_so_under_masks_and_dropout_too(dtype):
    torch.set_num_threads(2)
    q, k, v = (random(2, n, 4, 64, dtype=dtype).transpose(1, 2) for n in (3, 2100, 2100))
    keep = torch.arange(2100) < torch.randint(2100, (2, 4, 1, 1))
    before = _C.bundled_calls()
    check(q.device, q, k, v, attn_mask=keep, dropout_p=0.2, sinks=random(4))
    assert _C.bundled_calls() > before


def test_rows_of_a_cache_without_pages(device):
    k_cache, v_cache, q = (
        torch.randn(5, 40, 2, 8),
        torch.randn(5, 40, 2, 8),
        torch.randn(3, 2, 4, 8),
    )
    k, v = torch.randn(2, 3, 2, 2, 8)
    rows, filled, starts = [4, 0, 2], [38, 0, 17], [5, 0, 17]
    caches = [cache.to(device, copy=True) for cache in (k_cache, v_cache)]
    lists = {"cache_batch_idx": rows, "cache_seqlens": filled, "cache_leftpad": starts}
    with runs_kernel():
        out = with_kvcache(
            q.to(device),
            *caches,
            *(k.to(device), v.to(device)),
            causal=True,
            **{name: torch.tensor(values, device=device) for name, values in lists.items()},
        )
    for n, (row, end, start) in enumerate(zip(rows, filled, starts, strict=True)):
        k_cache[row, end : end + 2], v_cache[row, end : end + 2] = k[n], v[n]
        seen = (cache[row, None, start : end + 2] for cache in (k_cache, v_cache))
        exact = flash_attn.flash_attn_func(q[n, None], *seen, causal=True)
        torch.testing.assert_close(out[n].cpu(), exact[0])
    torch.testing.assert_close([c.cpu() for c in caches], [k_cache, v_cache], rtol=0, atol=0)


@pytest.mark.parametrize("filled", [None, 9])
def test_one_length_for_all(filled):
    q, cache = torch.randn(2, 1, 2, 8), torch.randn(2, 12, 2, 8)
    exact = reference.attention(*(t.transpose(1, 2) for t in (q, *[cache[:, :filled]] * 2)))
    ours = with_kvcache(q, cache, cache, cache_seqlens=filled)
    torch.testing.assert_close(ours, exact.transpose(1, 2))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_rotary_embedding(device, interleaved, causal):
    angles, filled = torch.rand(20, 3) * 6, [11, 0]
    q, k, v = torch.randn(3, 2, 4, 2, 8)
    caches = torch.randn(2, 2, 20, 2, 8)

    def turned(x, positions):
        pairs = (
            x[..., :6].unflatten(-1, (3, 2)) if interleaved else x[..., :6].unflatten(-1, (2, 3)).mT
        )
        turn = torch.polar(torch.ones(()), angles[positions, None])
        pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turn)
        return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 6:]], -1)

    ours = caches.to(device, copy=True)
    given = (t.to(device) for t in (k, v, angles.cos(), angles.sin(), torch.tensor(filled)))
    out = with_kvcache(q.to(device), *ours, *given, causal=causal, rotary_interleaved=interleaved)
    for n, end in enumerate(filled):
        caches[:, n, end : end + 4] = torch.stack([turned(k[n], end + torch.arange(4)), v[n]])
        query = turned(q[n], end + torch.arange(4) * causal)[None]
        exact = flash_attn.flash_attn_func(query, *caches[:, n, None, : end + 4], causal=causal)
        torch.testing.assert_close(out[n].cpu(), exact[0])
    torch.testing.assert_close(ours.cpu(), caches)


def test_pages_are_read_where_they_lie():
    both = torch.randn(512, 2, 16, 8, 128)  # 64 MiB
    q, new = torch.randn(2, 1, 16, 128), torch.randn(2, 1, 8, 128)
    table = torch.randperm(512).view(2, -1)

    def step():
        with_kvcache(q, *both.unbind(1), new, new, cache_seqlens=4000, block_table=table)

    step()
    assert peak_mib(step) < 4


@pytest.mark.parametrize("case", ["transposed", "unlike", "narrow", "autocast"])
def test_a_cache_that_needs_a_copy_gets_one_of_its_used_pages_alone(device, case):
    width, dtype = (7, torch.float16) if case == "narrow" else (32, torch.float32)
    k_cache, v_cache = torch.zeros(2, 8192, 16, 2, width, dtype=dtype, device=device)
    if case == "transposed":
        k_cache, v_cache = (
            c.view(-1, 2, width, 16).permute(0, 3, 1, 2) for c in (k_cache, v_cache)
        )
    if case == "unlike":
        v_cache = v_cache.view(-1, 2, 16, width).transpose(1, 2)
    (q, k, v), outs = torch.randn(3, 2, 20, 2, width).to(dtype).to(device), []
    given = {"cache_seqlens": 0, "block_table": torch.tensor([[8000, 3, -1], [5, 4, -1]])}

    def step():
        outs.append(with_kvcache(q, k_cache, v_cache, k, v, **given))

    with torch.autocast(device.type, torch.bfloat16, enabled=case == "autocast"):
        step()
        torch.testing.assert_close(outs[0].cpu(), flash_attn.flash_attn_func(q, k, v).cpu())
        if device.type == "cpu":
            assert peak_mib(step) < 2
        else:
            vulkan.reset_peak_memory_stats()
            step()
            assert vulkan.max_memory_allocated() - vulkan.memory_allocated() < 2 << 20


def test_a_cache_from_inference_mode_is_not_half_written():
    with torch.inference_mode():
        cache = torch.zeros(1, 4, 1, 8)
    new = torch.ones(1, 1, 1, 8)
    with pytest.raises(ArgumentError, match="inference_mode"):
        with_kvcache(new, cache, cache, new, new, cache_seqlens=0)
    assert not cache.any()


TABLE = torch.tensor([[0, 1], [2, 3]])
BAD = {
    "has room for 8": {"cache_seqlens": torch.tensor([1, 8])},
    "before the sequences' starts": {"cache_seqlens": torch.tensor([1, -1])},
    "names page or row 4": {"block_table": TABLE + 1},
    "names page or row -1": {"block_table": TABLE - 1},
    "block_table must be int32 or int64": {"block_table": TABLE.float()},
    r"cache_seqlens must be .* shape \(2\)": {"cache_seqlens": torch.tensor([1, 1, 1])},
    "the cache only 1": {"block_table": TABLE[:1]},
    "cache_batch_idx must lie below": {"cache_batch_idx": torch.tensor([0, 2])},
    "does not go with block_table": {"cache_leftpad": torch.tensor([0, 0])},
    "to go into v_cache": {"v": torch.zeros(2, 1, 2, 8, dtype=torch.float64)},
    "v must be a": {"v": None},
    "cos and sin have 4 rows": {"rotary_cos": torch.ones(4, 2), "rotary_sin": torch.ones(4, 2)},
    "go together": {"rotary_cos": torch.ones(9, 2)},
    "window_size two integers": {"window_size": 4},
    "heads": {"q": torch.zeros(2, 1, 3, 8)},
    "dtype": {"q": torch.zeros(2, 1, 2, 8, dtype=torch.float64)},
    "alibi_slopes": {"alibi_slopes": torch.ones(5)},
}


@pytest.mark.parametrize("message", BAD)
def test_a_refused_call_has_written_nothing(device, message):
    new, caches = torch.ones(2, 1, 2, 8), torch.zeros(2, 4, 4, 2, 8, device=device)
    good = {"q": new, "k": new, "v": new, "block_table": TABLE, "cache_seqlens": 5}
    with pytest.raises(ArgumentError, match=message):
        with_kvcache(k_cache=caches[0], v_cache=caches[1], **on(device, good | BAD[message]))
    assert not caches.any()


def test_pages_have_no_backward():
    q, cache = torch.randn(1, 1, 8, requires_grad=True), torch.randn(1, 4, 1, 8)
    arguments = (q, cache, cache, offsets([1]), offsets([3]), 1, 3)
    out = flash_attn.flash_attn_varlen_func(*arguments, block_table=TABLE[:1])
    with pytest.raises(RuntimeError, match="no backward"):
        out.sum().backward()
