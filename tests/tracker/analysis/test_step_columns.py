import random
import sys

from tracker.analysis.step_columns import BLOCK_ROWS, StepColumns


def filled(rows, max_rows=1 << 20):
    columns = StepColumns(2, max_rows)
    for row in rows:
        columns.append(row)
    return columns


def test_rows_read_back_from_any_block():
    draw = random.Random(0).randrange
    rows = [[2 * n, draw(-(2**63), 2**63)] for n in range(1, 3 * BLOCK_ROWS + 10)]
    columns = filled([*rows, [2**63, 0]])
    for after, until in [(0, float("inf")), (2047, 2050), (2048, 4096), (6000, 6150), (-5, 1)]:
        assert columns.between(after, until).T.tolist() == [
            row for row in rows if after < row[0] <= until
        ]
    assert [columns.nearest(value) for value in (0, 2049, 2050, 10**6)] == [
        rows[at] for at in (0, 1023, 1024, -1)
    ]
    assert filled([]).nearest(1) is None


def test_counts_take_next_to_no_memory_and_the_oldest_rows_are_forgotten():
    columns = filled(([n, 8] for n in range(20 * BLOCK_ROWS)), max_rows=10 * BLOCK_ROWS)
    assert columns.nearest(0) == [10 * BLOCK_ROWS, 8]
    assert sum(map(sys.getsizeof, columns._blocks)) < 10 * BLOCK_ROWS / 4
