"""Torch's `BlockMask`, and `flex_attention`."""

import functools
import inspect

import numpy
import pytest
import torch
from harness import peak_mib
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, operands, random
from test_properties import DTYPES, LENGTHS, WIDTHS, draw_options, leaf
from torch.nn.attention import flex_attention as flex

import flash_ext
from flash_ext import _C, flex_attention, reference
from flash_ext import scaled_dot_product_attention as attention
from flash_ext._arguments import block_masks

DOCUMENTS = torch.repeat_interleave(torch.tensor([100, 7, 290, 1, 402]))


def mask_mods(device):
    documents, prefix = DOCUMENTS.to(device), torch.tensor([150, 20], device=device)
    return {
        "causal": lambda b, h, q, k: q >= k,
        "documents": lambda b, h, q, k: (documents[q] == documents[k]) & (q >= k),
        "prefix": lambda b, h, q, k: (k < prefix[b]) | (q >= k),
        "window for each head": lambda b, h, q, k: (q - k).abs() <= 10 + 70 * h,
        "neighbourhood": lambda b, h, q, k: (
            ((q // 20 - k // 20).abs() <= 2) & ((q % 20 - k % 20).abs() <= 3)
        ),
        "joined": flex.or_masks(lambda b, h, q, k: k < 3, lambda b, h, q, k: q == k),
        "nothing": lambda b, h, q, k: q < 0,
        "everything": flex.noop_mask,
    }


MASKS = list(mask_mods("cpu"))


def masks(name, device, shape, size=128):
    """The mask in blocks on the device, and whole on the CPU."""
    sparse = flex.create_block_mask(mask_mods(device)[name], *shape, device, BLOCK_SIZE=size)
    return sparse, flex.create_mask(mask_mods("cpu")[name], *shape, "cpu")


def check_sparse(device, name, q, k, v, size=128, **options):
    sparse, dense = masks(name, device, (*q.shape[:3], k.shape[2]), size)
    ours = functools.partial(attention, attn_mask=sparse)
    check(device, q, k, v, ours, functools.partial(reference.attention, attn_mask=dense), **options)


@pytest.mark.parametrize("name", MASKS)
def test_a_block_mask_equals_its_dense_mask(backend, name):
    check_sparse(backend, name, *operands((2, 2), 400, 430, 16))


@given(data=st.data())
def test_random_block_masks(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    dtype, width, group = draw(DTYPES), draw(WIDTHS), draw(st.integers(1, 2))
    queries, keys = (draw(LENGTHS.filter(bool) | st.integers(129, 400)) for _ in range(2))
    q = leaf(draw, (2, 2 * group, queries, width), dtype)
    k, v = (leaf(draw, (2, 2, keys, width), dtype) for _ in range(2))
    size, name = (
        draw(st.sampled_from(choices)) for choices in ([128, 64, 256, 50, (32, 200)], MASKS)
    )
    check_sparse(backend, name, q, k, v, size, enable_gqa=True, **draw_options(draw, 2 * group))


def test_the_lists_decide_where_mask_mod_is_not_asked(device):
    """A full block keeps all its scores, and one that is not listed none."""

    def lists(*rows):
        counts = torch.tensor([[[len(row) for row in rows]]], dtype=torch.int32)
        indices = torch.tensor([[[[*row, 0, 0, 0][:3] for row in rows]]], dtype=torch.int32)
        return counts.to(device), indices.to(device)

    sparse = flex.BlockMask.from_kv_blocks(
        *lists([2], []), *lists([0], [2, 1]), 64, lambda b, h, q, k: k % 2 == 0
    )
    dense = torch.zeros(128, 192, dtype=torch.bool)
    dense[:64, :64] = dense[:64, 128::2] = dense[64:, 64:] = True
    q, k, v = operands((1, 2), 128, 192, 8)
    ours = flex_attention(*(t.to(device) for t in (q, k, v)), block_mask=sparse)
    torch.testing.assert_close(ours.cpu(), reference.attention(q, k, v, dense))


def test_mask_mod_tells_heads_apart_under_lists_that_they_share():
    def mod(b, h, q, k):
        return (q + k + h + 2 * b) % 3 > 0

    q, k, v = operands((2, 3), 130, 130, 8)
    ours = flex_attention(q, k, v, None, flex.create_block_mask(mod, None, None, 130, 130, "cpu"))
    exact = reference.attention(q, k, v, flex.create_mask(mod, 2, 3, 130, 130, "cpu"))
    torch.testing.assert_close(ours, exact)


def test_empty_blocks_cost_nothing():
    q, k, v = operands((1, 1), 4096, 4096, 8)
    mask = flex.create_block_mask(lambda b, h, q, k: q // 256 == k // 256, 1, 1, 4096, 4096, "cpu")
    before = _C.scores_computed()
    flex_attention(q, k, v, block_mask=mask).sum().backward()
    assert _C.scores_computed() - before == 2 * 4096 * 256


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_worked_out_again_only_if_what_it_reads_has_changed(monkeypatch, mode):
    calls, work_out = [], block_masks._work_out
    monkeypatch.setattr(block_masks, "_work_out", lambda *a: calls.append(0) or work_out(*a))
    q, k, v = (t.detach() for t in operands((1, 1), 100, 100, 8))
    with mode():
        shift, state = torch.tensor(0), {"step": 2}

        def mod(b, h, q, k):
            return (q + k + shift) % state["step"] == 0

        mask = flex.create_block_mask(mod, 1, 1, 100, 100, "cpu")
        changes = [lambda: None, lambda: None, lambda: shift.add_(1), lambda: state.update(step=3)]
        changes.append(lambda: shift.data.add_(1))
        for change, expected in zip(changes, [1, 1, 2, 3, 4], strict=True):
            change()
            exact = reference.attention(q, k, v, flex.create_mask(mod, 1, 1, 100, 100, "cpu"))
            torch.testing.assert_close(flex_attention(q, k, v, block_mask=mask), exact)
            assert len(calls) == expected


@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, k: 3 * s.tanh()])
def test_hidden_keys_may_hold_anything(device, score_mod):
    mask = flex.create_block_mask(lambda b, h, q, k: (k < 70) | (k > 299), 1, 1, 90, 320, device)
    clean, results = [t.detach() for t in operands((1, 2), 90, 320, 8)], []
    for filler in (0.0, torch.nan):
        clean[1][:, :, 70:300] = clean[2][:, :, 70:300] = filler
        leaves = [t.to(device, copy=True).requires_grad_() for t in clean]
        out = flex_attention(*leaves, score_mod, mask)
        results.append([t.cpu() for t in (out, *torch.autograd.grad(out.square().sum(), leaves))])
    torch.testing.assert_close(*results)


def _modified(query, key, value, table, slopes, mask, block_size=None, return_lse=False):
    def score_mod(score, b, h, q, k):
        return 5 * (score / 5).tanh() + table[h, (q - k).clamp(-8, 8) + 8] - slopes[b] * (k % 7)

    return flex_attention(query, key, value, score_mod, mask, 0.3, True, return_lse)


def _modified_by_hand(query, key, value, table, slopes, mask, return_lse=False):
    q, k = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    bias = table[:, (q - k).clamp(-8, 8) + 8] - slopes[:, None, None, None] * (k % 7)
    bias = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
    options = {"scale": 0.3, "softcap": 5.0, "enable_gqa": True, "return_lse": return_lse}
    return reference.attention(query, key, value, bias, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [None, "documents", "window for each head", "nothing"])
def test_a_score_mod_gives_gradients_to_what_it_captures(device, name, dtype):
    sparse, dense = masks(name, device, (2, 4, 300, 280)) if name else (None, None)
    q, k, v = (random(2, *shape, 8, dtype=dtype) for shape in ((4, 300), (2, 280), (2, 280)))
    wide = torch.promote_types(dtype, torch.float32)
    check(
        device,
        *(q, k, v),
        functools.partial(_modified, mask=sparse),
        functools.partial(_modified_by_hand, mask=dense),
        table=random(4, 17, dtype=wide),
        slopes=random(2, dtype=wide),
        return_lse=True,
    )


class _Rounded(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, grad: grad)


def _without_gradient(score, weight, q, k):
    with torch.no_grad():
        gate = score.sigmoid()
    return score * gate * weight


def _written(score, weight, q, k):
    terms = torch.stack([score, score * weight, score * (q - k) / 100])
    terms[0] = 0
    terms[1:].mul_(0.5)
    total = score.new_zeros(()) + terms[0]
    total += terms.sum(0)
    return total


UNUSUAL = {
    "a function of autograd": lambda score, weight, q, k: _Rounded.apply(score) * weight,
    "no_grad": _without_gradient,
    "writes": _written,
    "undefined where hidden": lambda s, w, q, k: s / (q - k + 1.0).sqrt() - w * (q - k + 1.0).log(),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_score_mods(name):
    *inputs, weight = leaves = (*operands((1, 2), 150, 150, 8, dtype=torch.float64), random())
    mask, keep = masks("causal", "cpu", (1, 2, 150, 150))
    ours = flex_attention(*inputs, lambda s, b, h, q, k: UNUSUAL[name](s, weight, q, k), mask, 1.0)
    q, k = torch.arange(150)[:, None], torch.arange(150)
    scores = UNUSUAL[name](inputs[0] @ inputs[1].mT, weight, q, k.minimum(q))
    exact = scores.masked_fill(~keep, -torch.inf).softmax(-1) @ inputs[2]
    torch.testing.assert_close(*[(o, *torch.autograd.grad(o.sum(), leaves)) for o in (ours, exact)])


def test_a_mask_mod_may_write_and_use_numpy():
    def mod(b, h, q, k):
        document = torch.tensor(numpy.arange(150) // 50)
        apart = torch.stack([document[q] - document[k], q - k])
        apart[1] = 0
        return apart.abs().max() == 0

    (q, k, v), index = operands((1, 1), 150, 150, 8), torch.arange(150) // 50
    mask = flex.create_block_mask(mod, 1, 1, 150, 150, "cpu")
    for _ in range(2):
        exact = reference.attention(q, k, v, index[:, None] == index)
        torch.testing.assert_close(flex_attention(q, k, v, block_mask=mask), exact)


def test_chained_indices_gather_no_rows():
    table, (q, k, v) = torch.rand(1, 2048, 2048) < 0.5, operands((1, 1), 2048, 2048, 8)
    mask = flex.create_block_mask(lambda b, h, q, k: table[b, q, k], 1, 1, 2048, 2048, "cpu")
    expected, outs = flex_attention(q, k, v, block_mask=mask), []
    mask.mask_mod = lambda b, h, q, k: table[b][q][k]
    assert peak_mib(lambda: outs.append(flex_attention(q, k, v, block_mask=mask))) < 48
    assert torch.equal(outs[0], expected)


def test_only_a_plain_call_can_be_exported():
    class Model(torch.nn.Module):
        score_mod = None

        def forward(self, x):
            return flex_attention(x, x, x, self.score_mod)

    model, x = Model(), torch.randn(1, 1, 9, 8)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    model.score_mod = lambda score, *_: score
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(model, (x,))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_replaces_torchs_function():
    names = [list(inspect.signature(f).parameters) for f in (flex_attention, flex.flex_attention)]
    assert names[0][:9] == names[1][:9]
    q, k, v = (t.detach() for t in operands((2, 2), 200, 140, 16))
    mask, _ = masks("prefix", "cpu", (2, 2, 200, 140))
    arguments = (q, k[:1], v[:1], lambda s, b, h, q, k: s + (q - k) * 0.01 * h, mask)
    with torch.no_grad():
        ours, theirs = (
            function(*arguments, return_aux=flex.AuxRequest(lse=True))
            for function in (flex_attention, flex.flex_attention)
        )
    torch.testing.assert_close((ours[0], ours[1].lse), (theirs[0], theirs[1].lse))


def test_each_call_keeps_the_score_mod_that_it_was_given():
    """Layers that are made in a loop often share one closure."""
    (q, k, v), outs = operands((1, 1), 20, 20, 8), []

    def score_mod(score, *_):
        return score * factor

    for factor in (1.0, 3.0):  # noqa: B007
        outs.append(flex_attention(q, k, v, score_mod, scale=1.0))
    exact = sum(reference.attention(q, k, v, scale=scale) for scale in (1.0, 3.0))
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), q) for o in (sum(outs), exact)))


@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, k: s * 2])
def test_it_runs_in_a_compiled_function(score_mod):
    q, k, v = operands((2, 2), 140, 140, 8)
    mask, _ = masks("documents", "cpu", (2, 2, 140, 140))

    def step(q, k, v):
        return flex_attention(q * 2, k, v, score_mod, mask) + attention(q, k, v, mask)

    outs = step(q, k, v), torch.compile(step, backend="aot_eager")(q, k, v)
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), (q, k, v))) for out in outs])


@pytest.mark.parametrize(("modifies", "most"), [(False, 16), (True, 100)])
def test_memory_is_linear(modifies, most):
    """At this length a boolean mask would take 144 MiB, and the scores 576."""
    torch.set_num_threads(2)
    slope = random()

    def step(n):
        q, k, v = operands((1, 1), n, n, 8)
        counts = torch.arange(n // 128, dtype=torch.int32)
        indices = counts.repeat(len(counts), 1)
        mask = flex.BlockMask.from_kv_blocks(
            *(torch.ones_like(counts), indices.T, counts, indices),
            mask_mod=lambda b, h, q, k: q >= k,
            seq_lengths=(n, n),
        )
        score_mod = (lambda s, b, h, q, k: s + slope * (k - q)) if modifies else None
        return lambda: flex_attention(q, k, v, score_mod, mask).sum().backward()

    step(256)()
    assert peak_mib(step(12288)) < most


def _mask(mod=flex.noop_mask, shape=(1, 1, 10, 10)):
    mask = flex.create_block_mask(lambda b, h, q, k: q >= k, *shape, "cpu")
    mask.mask_mod = mod
    return {"block_mask": mask}


BAD = {
    "is for lengths": lambda: _mask(shape=(1, 1, 10, 12)),
    "do not broadcast": lambda: _mask(shape=(3, 1, 10, 10)),
    "must return torch.bool": lambda: _mask(lambda b, h, q, k: q - k),
    "mask_mod cannot branch": lambda: _mask(lambda b, h, q, k: q > k and k > 1),
    "score_mod cannot branch": lambda: {"score_mod": lambda s, b, h, q, k: s * [1, 2][h]},
    "must be a BlockMask": lambda: {"block_mask": torch.ones(10, 10, dtype=torch.bool)},
    "must be a function": lambda: {"score_mod": 2.0},
    "tensor of one element": lambda: {"score_mod": lambda *_: 0.0},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises(flash_ext.errors.ArgumentError, match=message):
        flex_attention(*operands((2, 2), 10, 10, 8), **BAD[message]())
