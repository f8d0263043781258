"""What a projection is. None is stored, so this may change.

A tensor is read in blocks, as for its digest, and folded into `BLOCK` sums: a count sketch. With
`key = block_key((seed << 32) + b)`, the value in column `c` of block `b` is added to sum

    (c + (key >> 32)) % BLOCK

and is negated first if bit 31 of `key * column_key(c)` is set. That is linear, so the projection of
a change `d` is the difference of two projections. Two values share a sum with a chance of at most
`1 / BLOCK`, and with unrelated signs. So the squared norm of the sums has the mean `|d|^2` and a
variance of at most `2 |d|^4 / BLOCK`, whether `d` is dense, sparse or of low rank. The norm itself
then has a standard deviation of at most 2.2%, and is exact for a tensor of one block.

On the host, the sums of a tensor that fits into one of the `NARROW` widths are its values.

Sums are float64, in which a change of one bit of a float32 weight survives the subtraction.
"""

ERROR = 0.09  # four standard deviations
RESOLUTION = 1e-12  # of the tensor's norm: a smaller change is the rounding of the sums
NARROW = (32, 256)
DTYPES = ("float32", "bfloat16", "float16", "float64")
