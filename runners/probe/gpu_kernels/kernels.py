"""The Triton source. A launch is given a table with a row for each tensor, and one to end it.

Programs write partial sums, which a second launch adds in a fixed order. Atomics would let the
norms of replicas differ. Nothing is specialised by a tensor's size or address, so a job runs the
very binaries that the self-test ran.

Projections do use atomics: they are estimates, and partial sums would take too much memory.
"""

# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import triton
import triton.language as tl

from ..checksums import definition as checksum
from ..sketches import definition as sketch

# A row: the tensor's first program, address, elements and kind; unless it is contiguous, the last
# two sizes and the strides of it as three axes; the columns of its matrix, or 0 for a vector.
FIRST, ADDRESS, COUNT, KIND, MIDDLE, INNER, STRIDES = map(tl.constexpr, range(7))
COLUMNS, FIELDS = tl.constexpr(9), tl.constexpr(10)
# Kinds from BYTE on have one byte each, and a row of the table that gives their values.
FLOAT32, BFLOAT16, FLOAT16, INT16, INT32, INT64, BYTE = map(tl.constexpr, range(7))

BLOCK = tl.constexpr(checksum.BLOCK)
SPAN = tl.constexpr(16 * checksum.BLOCK)  # words for a program of one warp
PIECE = tl.constexpr(256)
PROJECTED = tl.constexpr(64 * checksum.BLOCK)  # values for a program

HEIGHT, WIDTH, STRIP = tl.constexpr(64), tl.constexpr(1024), tl.constexpr(32)  # of a sketch's tile
KEYS = tl.constexpr(len(sketch.FREQUENCIES))
COMPONENTS, LANES = tl.constexpr(sketch.COMPONENTS), tl.constexpr(32)
VALUES = tl.constexpr(sketch.RECORD - 1)
MODULUS = tl.constexpr(sketch.MODULUS)


@triton.jit
def _own_row(table, tensors):
    program = tl.program_id(0)
    owner, beyond = program * 0, tensors
    while beyond - owner > 1:
        middle = (owner + beyond) // 2
        reached = tl.load(table + FIELDS * middle + FIRST) <= program
        owner, beyond = tl.where(reached, middle, owner), tl.where(reached, beyond, middle)
    return table + FIELDS * owner


@triton.jit
def _offsets(row, logical):
    """Where the elements with these row-major indices lie."""
    inner = tl.load(row + INNER).to(tl.int32)
    at = logical
    if inner != 0:
        middle, index = tl.load(row + MIDDLE).to(tl.int32), logical.to(tl.int32)
        line = index // inner
        plane = line // middle
        at = plane.to(tl.int64) * tl.load(row + STRIDES)
        at += (line - plane * middle).to(tl.int64) * tl.load(row + STRIDES + 1)
        at += (index - line * inner).to(tl.int64) * tl.load(row + STRIDES + 2)
    return at


@triton.jit
def _floats(words, kind):
    """The values of int32 words of one of the three floating kinds."""
    if kind == FLOAT32:
        values = words.to(tl.float32, bitcast=True)
    elif kind == BFLOAT16:
        values = (words << 16).to(tl.float32, bitcast=True)
    else:
        values = words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _aligned(address, DTYPE: tl.constexpr):
    """Only with this promise does the compiler load 16 bytes at a time."""
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _block_key(block):
    """`definition.block_keys`, in signed arithmetic."""
    key = (block + 1) * -0x61C8864680B583EB
    key = (key ^ ((key >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    key = (key ^ ((key >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (key ^ ((key >> 31) & 0x1FFFFFFFF)) | 1


@triton.jit
def _sum_blocks(data, start, end, column_keys, KIND: tl.constexpr):
    """Whole blocks of aligned floats. Squares are float32 here: most GPUs are slow at float64."""
    columns = tl.arange(0, BLOCK)
    digest, squares = start * 0, tl.full((), 0, tl.float32)
    block = start // BLOCK
    while block * BLOCK < end:
        words = tl.load(data + block * BLOCK + columns).to(tl.int32)
        # Loaded each time: kept outside the loop, they are widened, and each product takes four
        # instructions in place of one.
        keys = tl.load(column_keys + columns)
        digest += tl.sum(words.to(tl.int64) * keys.to(tl.int64), 0) * _block_key(block)
        values = _floats(words, KIND)
        squares += tl.sum(values * values, 0)
        block += 1
    return digest, squares


@triton.jit
def _sum_words(row, start, end, column_keys, byte_values):
    """Words of any kind, alignment and strides, with squares that cannot leave their range."""
    address, kind = tl.load(row + ADDRESS), tl.load(row + KIND)
    digest, squares = start * 0, tl.zeros((PIECE,), tl.float64)
    at = start
    while at < end:
        index = at + tl.arange(0, PIECE)
        inside = index < end
        offsets = _offsets(row, index >> (kind == INT64).to(tl.int64))
        if kind == INT64:
            whole = tl.load(address.to(tl.pointer_type(tl.int64)) + offsets, inside, 0)
            is_high = (index & 1) == 1
            words = tl.where(is_high, whole >> 32, whole).to(tl.int32)
            values = tl.where(is_high, 0, whole).to(tl.float64)
        elif kind >= BYTE:
            words = tl.load(address.to(tl.pointer_type(tl.int8)) + offsets, inside, 0).to(tl.int32)
            found = tl.load(byte_values + (kind - BYTE) * 256 + (words & 255), inside, 0)
            values = found.to(tl.float64)
        else:
            words = _load_words(address, offsets, inside, kind)
            values = _floats(words, kind).to(tl.float64) if kind < INT16 else words.to(tl.float64)
        keys = tl.load(column_keys + (index & (BLOCK - 1)))
        digest += tl.sum(words.to(tl.int64) * keys.to(tl.int64), 0) * _block_key(at // BLOCK)
        squares += values * values
        at += PIECE
    return digest, tl.sum(squares, 0)


@triton.jit
def _load_words(address, offsets, inside, kind):
    if (kind == FLOAT32) | (kind == INT32):
        words = tl.load(address.to(tl.pointer_type(tl.int32)) + offsets, inside, 0)
    else:
        words = tl.load(address.to(tl.pointer_type(tl.int16)) + offsets, inside, 0).to(tl.int32)
    return words


@triton.jit(do_not_specialize=["tensors"])
def checksum_spans(table, tensors, column_keys, byte_values, sums):
    """`sums` gets each program's digest, then the bits of each one's float64 sum of squares."""
    row = _own_row(table, tensors)
    address, kind = tl.load(row + ADDRESS), tl.load(row + KIND)
    start = (tl.program_id(0) - tl.load(row + FIRST)) * SPAN
    end = tl.minimum(start + SPAN, tl.load(row + COUNT) << (kind == INT64).to(tl.int64))
    digest, squares, done = start * 0, tl.full((), 0, tl.float32), start
    if (kind < INT16) & (address % 16 == 0) & (tl.load(row + INNER) == 0):
        done = end // BLOCK * BLOCK
        if kind == FLOAT32:
            data = _aligned(address, tl.int32)
            digest, squares = _sum_blocks(data, start, done, column_keys, FLOAT32)
        else:
            halves = _aligned(address, tl.int16)
            if kind == BFLOAT16:
                digest, squares = _sum_blocks(halves, start, done, column_keys, BFLOAT16)
            else:
                digest, squares = _sum_blocks(halves, start, done, column_keys, FLOAT16)
        is_exact = ((squares > 1e-25) & (squares < 1e38)) | ((squares == 0) & (digest == 0))
        if is_exact == 0:
            digest, squares, done = start * 0, tl.full((), 0, tl.float32), start
    more_digest, more_squares = _sum_words(row, done, end, column_keys, byte_values)
    total = squares.to(tl.float64) + more_squares
    tl.store(sums + tl.program_id(0), digest + more_digest)
    tl.store(sums + tl.num_programs(0) + tl.program_id(0), total.to(tl.int64, bitcast=True))


@triton.jit(do_not_specialize=["tensors"])
def add_checksums(table, tensors, sums, totals):
    """`totals` is as `sums`, by tensor."""
    row = table + FIELDS * tl.program_id(0)
    at, end = tl.load(row + FIRST), tl.load(row + FIELDS + FIRST)
    programs = tl.load(table + FIELDS * tensors + FIRST)
    digests, squares = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.float64)
    while at < end:
        index = at + tl.arange(0, BLOCK)
        digests += tl.load(sums + index, index < end, 0)
        squares += tl.load(sums + programs + index, index < end, 0).to(tl.float64, bitcast=True)
        at += BLOCK
    tl.store(totals + tl.program_id(0), tl.sum(digests, 0))
    tl.store(totals + tensors + tl.program_id(0), tl.sum(squares, 0).to(tl.int64, bitcast=True))


@triton.jit(do_not_specialize=["tensors", "seed", "sign"])
def project_spans(table, tensors, column_keys, seed, sign, totals):
    """As `projections.portable.project`. A row's COLUMNS holds its row of `totals`."""
    row = _own_row(table, tensors)
    address, kind, count = tl.load(row + ADDRESS), tl.load(row + KIND), tl.load(row + COUNT)
    at = (tl.program_id(0) - tl.load(row + FIRST)) * PROJECTED
    end = tl.minimum(at + PROJECTED, count)
    lanes = tl.arange(0, BLOCK)
    sums, squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    while at < end:
        key = _block_key((seed.to(tl.int64) << 32) + at // BLOCK)
        columns = (lanes - (key >> 32).to(tl.int32)) & (BLOCK - 1)
        words = _load_words(address, _offsets(row, at + columns), at + columns < end, kind)
        values = _floats(words, kind).to(tl.float64)
        sums += tl.where(key.to(tl.int32) * tl.load(column_keys + columns) < 0, -values, values)
        squares += values * values
        at += BLOCK
    out = totals + tl.load(row + COLUMNS) * (BLOCK + 1)
    tl.atomic_add(out + lanes, sums * sign.to(tl.float64), sem="relaxed")
    if sign > 0:
        tl.atomic_add(out + BLOCK, tl.sum(squares, 0), sem="relaxed")


@triton.jit
def _load_strip(row, rows, left, columns):
    """STRIP columns of some rows of the matrix, with zeros beyond its edges."""
    address, kind, count = tl.load(row + ADDRESS), tl.load(row + KIND), tl.load(row + COUNT)
    across = left + tl.arange(0, STRIP)[None, :]
    if (address % 16 == 0) & ((columns | count) % 8 == 0) & (tl.load(row + INNER) == 0):
        # Shifted, so that the compiler sees that eight neighbours are all inside or all outside.
        width, size = columns >> 3 << 3, count >> 3 << 3
        near = (left >> 3 << 3) + tl.arange(0, STRIP)[None, :]
        at = rows[:, None] * width + near
        within = (near < width) & (at < size)
        if kind == FLOAT32:
            words = tl.load(_aligned(address, tl.int32) + at, within, 0)
        else:
            words = tl.load(_aligned(address, tl.int16) + at, within, 0).to(tl.int32)
    else:
        logical = rows[:, None] * columns + across
        inside = (across < columns) & (logical < count)
        words = _load_words(address, _offsets(row, logical), inside, kind)
    return _floats(words, kind)


@triton.jit(do_not_specialize=["tensors"])
def sketch_tiles(table, tensors, column_keys, frequencies, sums):
    """Each program's row of `sums` is a record without its position, and with a squared norm.

    `column_keys` has the cosines and sines of a tile's own columns. `frequencies` has four rows, of
    a lane for each component and one for the plain sum: the row frequency, what each column of the
    matrix adds to that, the column frequency, and which of the keys that is.
    """
    row = _own_row(table, tensors)
    columns = tl.load(row + COLUMNS)
    is_folded = columns == 0
    columns = tl.where(is_folded, WIDTH, columns)
    tile, across = tl.program_id(0) - tl.load(row + FIRST), (columns + WIDTH - 1) // WIDTH
    rows, left = tile // across * HEIGHT + tl.arange(0, HEIGHT), tile % across * WIDTH

    keys = tl.arange(0, 2 * KEYS)
    products = tl.zeros((HEIGHT, 2 * KEYS), tl.float32)
    totals, squares = tl.zeros((HEIGHT, STRIP), tl.float32), tl.zeros((HEIGHT, STRIP), tl.float32)
    done = left * 0
    while done < tl.minimum(WIDTH, columns - left):
        values = _load_strip(row, rows, left + done, columns)
        own = column_keys + (done + tl.arange(0, STRIP))[:, None] * (2 * KEYS) + keys[None, :]
        products = tl.dot(values, tl.load(own), products, input_precision="ieee")
        totals += values
        squares += values * values
        done += STRIP

    lanes = tl.arange(0, LANES)
    key = tl.load(frequencies + 3 * LANES + lanes)[None, :]
    cosines = ((keys[:, None] == key) & (key < KEYS)).to(tl.float32)
    sines = (keys[:, None] == key + KEYS).to(tl.float32)
    real = tl.dot(products, cosines, input_precision="ieee")
    real = tl.where(key == KEYS, tl.sum(totals, 1)[:, None], real)
    imaginary = tl.dot(products, sines, input_precision="ieee")

    by_column = tl.load(frequencies + 2 * LANES + lanes)
    by_row = tl.load(frequencies + lanes) + tl.load(frequencies + LANES + lanes) * columns
    by_row = tl.where(is_folded, by_column * WIDTH, by_row) & (MODULUS - 1)
    # Whole turns are dropped in integers, so far indices are as precise as near ones.
    turns = (rows[:, None] * by_row[None, :] + left * by_column[None, :]) & (MODULUS - 1)
    angles = ((turns ^ (MODULUS // 2)) - MODULUS // 2).to(tl.float32) * (
        6.283185307179586 / MODULUS
    )
    cosine, sine = tl.cos(angles), tl.sin(angles)

    out = sums + tl.program_id(0).to(tl.int64) * VALUES
    place = tl.where(lanes == COMPONENTS, 1, 2 + 2 * lanes)
    tl.store(out, tl.sum(tl.sum(squares, 1), 0))
    tl.store(out + place, tl.sum(real * cosine - imaginary * sine, 0), lanes <= COMPONENTS)
    tl.store(out + place + 1, tl.sum(real * sine + imaginary * cosine, 0), lanes < COMPONENTS)


@triton.jit
def add_sketches(table, sums, records):
    """`records` is as `sums`, by tensor, and with the norm itself."""
    row = table + FIELDS * tl.program_id(0)
    at, end = tl.load(row + FIRST), tl.load(row + FIELDS + FIRST)
    lanes = tl.arange(0, 2 * LANES)
    totals = tl.zeros((STRIP, 2 * LANES), tl.float64)
    while at < end:
        index = at + tl.arange(0, STRIP)[:, None]
        inside = (index < end) & (lanes[None, :] < VALUES)
        totals += tl.load(sums + index * VALUES + lanes[None, :], inside, 0).to(tl.float64)
        at += STRIP
    total = tl.sum(totals, 0)
    total = tl.where(lanes == 0, tl.sqrt(tl.abs(total)), total)
    tl.store(records + tl.program_id(0) * VALUES + lanes, total.to(tl.float32), lanes < VALUES)
