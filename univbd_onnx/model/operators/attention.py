"""Attention without a cache, as vision transformers use it: ONNX's operator and onnxruntime's fusions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from univbd_onnx.model.operators.registry import operator


def _heads(tokens: Tensor, count: int) -> Tensor:
    """(N, T, heads * D) as (N, heads, T, D)."""
    return tokens if tokens.ndim == 4 else tokens.unflatten(2, (count, -1)).transpose(1, 2)


def _refuse(*inputs: Tensor | None) -> None:
    if any(tensor is not None for tensor in inputs):
        raise NotImplementedError("a key-value cache or padding lengths")


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor | None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    is_causal: int = 0,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Tensor:
    _refuse(*cache)
    q, k, v = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if k.shape[1] != q.shape[1]:
        k, v = (shared.repeat_interleave(q.shape[1] // k.shape[1], 1) for shared in (k, v))
    scores = (q * (scale or q.shape[3] ** -0.5)) @ k.transpose(2, 3)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    ahead = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]
    for distance, limit in ((ahead, 0 if is_causal else right_window_size), (-ahead, left_window_size)):
        if limit >= 0:
            scores = scores.masked_fill(distance > limit, -math.inf)
    weights = scores.softmax(3)
    mixed = (weights if mask is None else weights.nan_to_num(0)) @ v  # a row that is all masked gives zeros
    return mixed if query.ndim == 4 else mixed.transpose(1, 2).flatten(2)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *cache: Tensor | None,
    num_heads: int,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> Tensor:
    _refuse(padding, *cache)
    if bias is not None:
        shifts = bias.split_with_sizes([query.shape[2], key.shape[2], value.shape[2]])
        query, key, value = query + shifts[0], key + shifts[1], value + shifts[2]
    heads = num_heads
    return attention(
        query, key, value, attention_bias, q_num_heads=heads, kv_num_heads=heads, scale=scale, is_causal=unidirectional
    )


@operator("com.microsoft.Attention")
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = 0.0,
) -> Tensor:
    q, k, v = (x @ weight).split_with_sizes(qkv_hidden_sizes or [weight.shape[1] // 3] * 3, 2)
    return multi_head_attention(
        q, k, v, bias, padding, attention_bias, past, num_heads=num_heads, scale=scale, unidirectional=unidirectional
    )


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else table[positions])[:, None, :, : width // 2] for table in (cos, sin))
    pair_axis = 4 if interleaved else 3
    real, imaginary = heads[..., :width].unflatten(3, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    turned = torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], pair_axis).flatten(3)
    heads = torch.cat([turned, heads[..., width:]], 3)
    return heads if x.ndim == 4 else heads.transpose(1, 2).flatten(2)
