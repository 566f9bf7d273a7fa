"""Compact text embeddings: int8 for a caption's tokens, and a few basis vectors for its padding.

A tensor has a row for each token, and nothing says which are padding: a row goes into the basis if the others nearly
express it. Each row is checked by itself, so the bound holds on the tokens and on the padding, wherever those are.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, TypeVar

from latentcache.cache.tensors import ITEM_BYTES, Layout, TensorEntry

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

BOUND = 0.01  # on each row's error, relative to its norm

_EXACT, _INT8, _COMBINED = range(3)  # the kinds of row
_PART_TYPES = {"kinds": "U8", "vectors": "I8", "scales": "F32", "channels": "BF16", "weights": "I8", "norms": "BF16"}
_CHECKED = 0.99 * BOUND  # another device's sums round differently
_AIM = 0.95 * BOUND  # for the basis, before anything is rounded
_OUTLIER = 8  # times a common row's norm. The rest of such a row would drown in 1% of its few huge channels
_LEVERAGE = 0.8  # above which a row has too little in common with the others
_SKETCH, _SPARE = 48, 8  # the vectors that the range finder looks for, and how many of them must be left over
_HEAVY = 0.1  # the share of the rows' norm above which a basis vector needs more than 8 bits
_TINY, _LEAST_NORM = 1e-30, 1e-12


# Reading


def parts_of(tensors: Mapping[str, T], name: str) -> dict[str, T]:
    """Return the parts in which a slot holds a tensor, which are named `<name>:<part>`. An exact tensor has none."""
    return {stored.partition(":")[2]: each for stored, each in tensors.items() if stored.startswith(f"{name}:")}


def expanded_layout(layout: Layout) -> Layout | None:
    """Return the types and shapes of a slot's tensors once they are expanded, or None if some parts do not fit."""
    expanded = {}
    for name in dict.fromkeys(stored.partition(":")[0] for stored in layout):
        parts = parts_of(layout, name)
        tensor = _expanded_entry(parts) if parts else layout[name]
        if tensor is None or (parts and name in layout):
            return None
        expanded[name] = tensor
    return expanded


def _expanded_entry(parts: Layout) -> TensorEntry | None:
    try:
        dtype, (exact, *row_shape) = parts["exact"][:2]
        (vectors, _), width = parts["vectors"].shape, prod(row_shape)
        combined, rank = parts["weights"].shape if "weights" in parts else (0, 0)
    except (KeyError, ValueError):
        return None
    rows = exact + vectors - rank + combined
    shapes = {"kinds": (rows,), "vectors": (vectors, width), "scales": (vectors,), "channels": (width,)}
    shapes |= {"weights": (combined, rank), "norms": (combined,)} if rank else {}
    expected = {part: (_PART_TYPES[part], shape) for part, shape in shapes.items()}
    stated = {part: entry[:2] for part, entry in parts.items() if part != "exact"}
    is_valid = stated == expected and rank <= vectors and dtype in ("F16", "BF16", "F32")
    return TensorEntry(dtype, (rows, *row_shape), 0, rows * width * ITEM_BYTES[dtype]) if is_valid else None


def load_expanded(file: bytes) -> dict[str, Tensor]:
    """Load a column shard's safetensors member, or one slot of it, as exact storage would hold it."""
    from safetensors.torch import load

    slots: dict[str, dict[str, Tensor]] = {}
    for stored, tensor in load(file).items():
        name, dot, number = stored.partition(".")
        slots.setdefault(dot + number, {})[name] = tensor
    return {name + suffix: tensor for suffix, slot in slots.items() for name, tensor in expand(slot).items()}


def expand(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a slot's tensors as exact storage would hold them."""
    import torch

    expanded = {}
    for name in dict.fromkeys(stored.partition(":")[0] for stored in tensors):
        if parts := parts_of(tensors, name):
            exact = parts["exact"]
            rows = exact.new_empty(len(parts["kinds"]), *exact.shape[1:], dtype=torch.float32)
            expanded[name] = expand_into(rows, parts).to(exact.dtype)
        else:
            expanded[name] = tensors[name]
    return expanded


def expand_into(out: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
    """Fill a float32 tensor from its parts, and return it. The host never waits for the device."""
    import torch

    rows, exact, weights = out.view(len(out), -1), parts["exact"].flatten(1), parts.get("weights")
    vectors = parts["vectors"].float().mul_(parts["scales"][:, None]).mul_(parts["channels"].float())
    positions, own = parts["kinds"].argsort(stable=True), len(vectors) - (0 if weights is None else weights.shape[1])
    if weights is not None:  # with zeros for the other rows, the product needs no copying
        spread = rows.new_zeros(len(rows), weights.shape[1])
        spread.index_copy_(0, positions[-len(weights) :], weights * parts["norms"].float()[:, None])
        torch.mm(spread, vectors[own:], out=rows)
    rows.index_copy_(0, positions[: len(exact)], exact.float())
    rows.index_copy_(0, positions[len(exact) : len(exact) + own], vectors[:own])
    return out


# Writing


def compress(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a slot's tensors as compact storage holds them, on their device. One that would gain nothing stays."""
    import torch

    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        has_rows = tensor.is_floating_point() and tensor.ndim > 1 and ":" not in name
        with torch.autocast(tensor.device.type, enabled=False):
            parts = _compress(tensor) if has_rows else None
        is_smaller = parts and sum(part.nbytes for part in parts.values()) < tensor.nbytes
        stored |= {f"{name}:{part}": each for part, each in parts.items()} if parts and is_smaller else {name: tensor}
    return stored


def _compress(tensor: Tensor) -> dict[str, Tensor] | None:
    """Return a tensor's parts, with each row of the cheapest kind that decodes within the bound."""
    import torch

    rows = tensor.flatten(1).float()
    norms = rows.norm(dim=1)
    is_measurable = norms.isfinite() & ((norms > _LEAST_NORM) | (rows.abs().amax(dim=1) == 0))  # in float32
    if len(rows) < 2 or not is_measurable.all():
        return None
    kinds = torch.full_like(norms, _INT8, dtype=torch.uint8)
    kinds[norms > _OUTLIER * norms.where(norms > 0, torch.nan).nanquantile(0.8, interpolation="lower")] = _EXACT
    kinds[0] = _EXACT  # a language model's first token is such an outlier, and this row states the type
    directions = rows / norms.clamp_min(_TINY)[:, None]
    combined, shares, basis = _find_basis(directions, kinds == _INT8)
    kinds[combined] = _COMBINED

    strengths = shares.square().sum(0).div(max(len(shares), 1)).sqrt()
    channels = torch.cat([directions[kinds == _INT8], basis * strengths[:, None], torch.zeros_like(rows[:1])])
    channels = channels.abs().amax(0).clamp_min(1e-6).bfloat16()
    rounded = norms.bfloat16()
    weights = rows.new_zeros(len(rows), len(basis)).index_copy_(0, combined, shares)
    weights *= (norms / rounded.clamp_min(_TINY))[:, None]
    weights, vectors, scales = _round_product(weights, basis / channels, strengths > _HEAVY)

    decoded = torch.empty_like(rows)
    for _ in range(3):  # a row that fails moves to the next better kind
        own, own_scales = _round_rows(rows[kinds == _INT8] / channels)
        parts = {"kinds": kinds, "exact": tensor[kinds == _EXACT], "channels": channels}
        if (kinds == _COMBINED).any():
            own, own_scales = torch.cat([own, vectors]), torch.cat([own_scales, scales])
            parts |= {"weights": weights[kinds == _COMBINED].contiguous(), "norms": rounded[kinds == _COMBINED]}
        if not len(own):
            break
        parts |= {"vectors": own, "scales": own_scales}
        is_within = expand_into(decoded, parts).to(tensor.dtype).float().sub_(rows).norm(dim=1) <= _CHECKED * norms
        if is_within.all():
            return parts
        kinds = kinds.where(is_within, kinds.clamp_min(1) - 1)
    return None


def _find_basis(directions: Tensor, is_free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return which of the free rows are cheaper as combinations, their weights, and the basis of unit vectors."""
    import torch

    device, width = directions.device, directions.shape[1]
    solver = "cpu" if device.type == "mps" else device  # which has no float64
    gram = (directions @ directions.T).to(solver).double()
    ridge = torch.eye(len(gram), dtype=gram.dtype, device=solver) * BOUND**2
    leverage = 1 - BOUND**2 * torch.linalg.inv_ex(gram + ridge).inverse.diagonal()
    chosen = (is_free.to(solver) & (leverage < _LEVERAGE)).nonzero()[:, 0]
    nothing = chosen[:0].to(device), directions.new_zeros(0, 0), directions[:0]
    if not len(chosen):
        return nothing
    gram = gram[chosen][:, chosen]
    for most in (_SKETCH, len(gram)):
        values, vectors = _leading_eigenvectors(gram, most)
        fails = gram.diagonal()[:, None] - (vectors.square() * values).cumsum(1) > _AIM**2  # by row and rank
        ranks, failing = torch.arange(1, len(values) + 1, device=solver), fails.sum(0)
        ranks += 2 * (values > _HEAVY**2 * len(gram)).cumsum(0)  # as `_round_product` stores them
        sizes = (failing + ranks) * width + (len(gram) - failing) * ranks
        rank = int(sizes.argmin()) + 1
        if (rank <= most - _SPARE and int(failing[rank - 1]) <= most) or most >= len(gram):
            break
    if sizes.min() >= len(gram) * width:
        return nothing
    vectors, fits, chosen = vectors[:, :rank].float().to(device), ~fails[:, rank - 1].to(device), chosen.to(device)
    basis = vectors.T @ directions[chosen]
    lengths = basis.norm(dim=1).clamp_min(_TINY)
    return chosen[fits], vectors[fits] * lengths, basis / lengths[:, None]


def _leading_eigenvectors(gram: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return a symmetric matrix's largest eigenvalues and their vectors, by a seeded range finder if they are few."""
    import torch

    if count >= len(gram):
        values, vectors = torch.linalg.eigh(gram)
        return values.flip(0), vectors.flip(1)
    span = torch.randn(len(gram), count, generator=torch.Generator().manual_seed(0), device="cpu").to(gram)
    for _ in range(2):
        span = torch.linalg.qr(gram @ span).Q
    values, vectors = _leading_eigenvectors(span.T @ gram @ span, count)
    return values, span @ vectors


def _round_product(weights: Tensor, basis: Tensor, is_heavy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return int8 weights and vectors, and the vectors' scales. Two more vectors undo a heavy one's rounding."""
    import torch

    def lost(rows: Tensor) -> Tensor:
        values, scales = _round_rows(rows)
        return rows - values * scales[:, None]

    heavy_weights, heavy = weights.T[is_heavy], basis[is_heavy]
    columns, column_scales = _round_rows(torch.cat([weights.T, heavy_weights, lost(heavy_weights)]))
    vectors, scales = _round_rows(torch.cat([basis, lost(heavy), heavy]))
    return columns.T, vectors, scales * column_scales


def _round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows as int8, and the scale of each."""
    import torch

    scales = rows.abs().amax(dim=1) / 127
    return (rows / scales.clamp_min(_TINY)[:, None]).round_().to(torch.int8), scales
