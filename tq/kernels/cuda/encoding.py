"""A faster `tq.kv.store.Store.write_codes`: centre and reorder, then rotate, round and pack each stage."""

import triton
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Codes
from tq.kernels.cuda.check import check_encode
from tq.kernels.cuda.floats import TINY, dot, max_abs, narrow, widen
from tq.kernels.cuda.launch import kernel, launch
from tq.kernels.cuda.plan import Shape, plan
from tq.kernels.cuda.rope import cos_sin
from tq.kernels.cuda.rounding import along_trellis, nearest
from tq.kernels.cuda.tensors import options_of, tensors_of


@triton.jit
def _multiply(
    x: tl.tensor, matrix: tl.tensor, IN_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """x @ matrix -> (rows, WIDTH). It takes 16 rows of the matrix at a time, to fit a T4's shared memory."""
    y = tl.full((x.shape[0], WIDTH), 0.0, tl.float32)
    for start in range(0, x.shape[1], 16):
        inner = start + tl.arange(0, 16)
        columns = tl.gather(x, tl.broadcast_to(inner[None, :], (x.shape[0], 16)), 1)
        y += dot(
            columns, tl.load(matrix + inner[:, None] * IN_STRIDE + tl.arange(0, WIDTH)[None, :] * OUT_STRIDE)
        )
    return y


@triton.jit
def _store_packed(rows: tl.tensor, index: tl.tensor, valid: tl.tensor, STAGE: tl.constexpr) -> None:
    """As in `tq.packing`, eight indices make one 64-bit word, of which `bits` bytes are stored."""
    eighth = tl.arange(0, 8)[None, None, :]
    eights = tl.reshape(index, (index.shape[0], STAGE.width // 8, 8)).to(tl.int64)
    words = tl.sum(eights << (eighth * STAGE.bits), 2, keep_dims=True)
    byte = tl.arange(0, STAGE.width // 8)[None, :, None] * STAGE.bits + eighth
    stored = valid[:, :, None] & (eighth < STAGE.bits) & (byte < (STAGE.count * STAGE.bits + 7) // 8)
    tl.store(rows[:, :, None] + STAGE.byte + byte, (words >> (eighth * 8)).to(tl.uint8), stored)


@triton.jit
def _encode_stage(
    x: tl.tensor,
    matrix: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    valid: tl.tensor,
    SHAPE: tl.constexpr,
    NUMBER: tl.constexpr,
) -> tl.tensor:
    """Write one stage's codes for x, (rows, padded dim), and return what is left for the next."""
    STAGE: tl.constexpr = SHAPE.stages[NUMBER]
    D: tl.constexpr = SHAPE.padded_dim
    place, in_bounds = tl.arange(0, D)[None, :], tl.arange(0, STAGE.width)[None, :] < STAGE.count
    matrix += STAGE.column * D
    levels += STAGE.level
    part = tl.where((place >= STAGE.start) & (place < STAGE.start + STAGE.count), x, 0.0)
    largest = max_abs(part, 1)
    part /= largest
    length = tl.sqrt(tl.sum(part * part, 1, keep_dims=True))
    y = _multiply(part / tl.maximum(length, TINY), matrix, 1, D, STAGE.width)
    if STAGE.scale == "norm" and scales.dtype.element_ty == tl.uint8:
        y *= largest * length / widen(narrow(largest * length, tl.uint8))

    if STAGE.states:
        index, number = along_trellis(y, levels, STAGE)
    else:
        index = nearest(y, levels, STAGE.bits, 1)
        number = index
    _store_packed(rows, tl.where(in_bounds, index, 0), valid, STAGE)

    c = tl.load(levels + number, in_bounds, 0.0)
    overlap, energy = tl.sum(y * c, 1, keep_dims=True), tl.sum(c * c, 1, keep_dims=True)
    scale = largest * length
    if STAGE.scale == "unbiased":
        scale /= tl.maximum(overlap, TINY)
    elif STAGE.scale == "least-squares":
        scale *= overlap / energy
    elif STAGE.scale == "length":
        scale /= tl.sqrt(energy)
    stored = narrow(scale, scales.dtype.element_ty)
    tl.store(scales, stored, valid)
    if STAGE.feeds_later:  # Use the scale as stored, so that the next stage corrects its rounding too.
        x -= widen(stored) * _multiply(c, matrix, D, 1, D)
    return x


@triton.jit
def encode_rows(
    vectors: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    codes: tl.tuple,
    options: tl.tuple,
    destination: tl.tuple,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes ROWS of the `count` vectors: a stretch of a prompt, or one token's heads."""
    count, heads, tokens = sizes
    ordered, centred = options
    capacity, first_row, first_position = destination
    vector = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, head, token = vector < count, vector // tokens, vector % tokens
    place = tl.arange(0, SHAPE.padded_dim)[None, :]
    in_bounds = valid & (place < SHAPE.dim)
    channel = tl.broadcast_to(place, in_bounds.shape)
    if ordered:
        channel = tl.load(codes.order + head * SHAPE.dim + place, in_bounds, 0).to(tl.int32)
    vectors += head // heads * strides[0] + head % heads * strides[1] + token * strides[2]
    x = widen(tl.load(vectors + channel * strides[3], in_bounds, 0.0))
    if centred:
        cos, sin = cos_sin(tl.load(codes.rope_channels + channel) * (first_position + token))
        partner = tl.load(codes.rope_channels + SHAPE.padded_dim + channel)
        x -= cos * tl.load(codes.mean + head * SHAPE.dim + channel, in_bounds, 0.0)
        x -= sin * tl.load(codes.mean + head * SHAPE.dim + partner, in_bounds & (partner < SHAPE.dim), 0.0)

    row = head * capacity + first_row + token
    rows, scales = codes.indices + row * SHAPE.row_bytes, codes.scales + row * len(SHAPE.stages)
    for s in tl.static_range(len(SHAPE.stages)):
        x = _encode_stage(x, codes.matrix, codes.levels, rows, scales + s, valid, SHAPE, s)


@kernel("vectors")
def encode_kernel(
    vectors: tl.tensor,
    codes: tl.tuple,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    token_stride: tl.int64,
    channel_stride: tl.int64,
    count: tl.int64,
    heads: tl.int32,
    tokens: tl.int32,
    ordered: tl.int32,
    centred: tl.int32,
    capacity: tl.int64,
    first_row: tl.int32,
    first_position: tl.int32,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Integers come one by one, since Triton would specialise on those inside a tuple."""
    strides, sizes = (batch_stride, head_stride, token_stride, channel_stride), (count, heads, tokens)
    destination = capacity, first_row, first_position
    encode_rows(vectors, strides, sizes, codes, (ordered, centred), destination, SHAPE, ROWS)


def rows_of(shape: Shape) -> int:
    """The vectors to a program. Viterbi's search is serial, so with a trellis each gets a warp to itself."""
    return 8 if any(stage.states for stage in shape.stages) else 16


def encode(x: Tensor, codes: Codes, row: int, position: int) -> None:
    """A faster `tq.kv.store.Store.write_codes`, in one launch.

    x is (batch, heads, tokens, dim). Its first token stands at `position`, and its code goes to `row`.
    """
    shape, (batch, heads, tokens, _) = plan(codes.layout).shape, x.shape
    count, capacity, rows = batch * heads * tokens, codes.indices.shape[2], rows_of(shape)
    if not 0 <= row <= capacity - tokens:
        raise ValueError(f"{tokens} tokens from row {row} on do not fit in {capacity} rows")
    launch(
        encode_kernel,
        (-(-count // rows),),
        (x.dtype,),
        lambda: check_encode(encode, x, codes),
        x,
        tensors_of(codes),
        *x.stride(),
        count,
        heads,
        tokens,
        *options_of(codes),
        capacity,
        row,
        position,
        SHAPE=shape,
        ROWS=rows,
        num_warps=8,
        num_stages=1,
    )
