"""The tables, in the schema `internal`. Users query the views in `tracker.store.views` instead.

A change here needs a revision in migrations/; a test holds the two together. There are no keys:
rows are written by one process at a time, and an index would be copied at every sync.
"""

from typing import Any

from duckdb_engine.datatypes import UBigInteger
from sqlalchemy import (
    ARRAY,
    JSON,
    REAL,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

METADATA = MetaData(schema="internal")


def _table(name: str, /, **columns: Any) -> Table:
    return Table(name, METADATA, *(Column(column, kind) for column, kind in columns.items()))


_PROCESS = {"run_id": String, "attempt": Integer, "rank": Integer}

# One row about the store itself.
STORE = _table("store", generation=String, home=String, views=String)
# What is stored of each run; see `ledger.Entry`.
IMPORTS = _table(
    "imports",
    run_id=String,
    signature=String,
    settled=BigInteger,
    status=String,
    live=Boolean,
    assessment=String,
    layout=String,
    problem=String,
)
# How far each log has been read; see `event_rows.Cursor`.
LOGS = _table(
    "logs",
    run_id=String,
    log=String,
    position=BigInteger,
    attempt=Integer,
    rank=Integer,
    host=String,
    pid=BigInteger,
    names=String,
    width=Integer,
    tables=Integer,
    lines=BigInteger,
    saves=BigInteger,
    count=JSON,
    holdings=JSON,
)
# What a run's ranks share; see `event_rows.Known`.
SHARED = _table("shared", run_id=String, names=ARRAY(String), lists=BigInteger)
# The sealed Parquet files.
SEGMENTS = _table(
    "segments", run_id=String, table_name=String, path=String, crc=BigInteger, revision=String
)
# Each run's whole assessment, compressed.
ASSESSMENTS = _table("assessments", run_id=String, json=LargeBinary)
RUNS = _table(
    "runs",
    run_id=String,
    name=String,
    project=String,
    group=String,
    status=String,
    started_at=DateTime,
    ended_at=DateTime,
    exit_code=Integer,
    attempts=Integer,
    world_size=Integer,
    steps=BigInteger,
    final_loss=Double,
    layout=String,
    errors=Integer,
    warnings=Integer,
    tags=ARRAY(String),
    notes=String,
    archived=Boolean,
    command=ARRAY(String),
    config=JSON,
    summary=JSON,
    provenance=JSON,
)
RANKS = _table(
    "ranks",
    **_PROCESS,
    host=String,
    pid=BigInteger,
    device=String,
    steps=BigInteger,
    exit_code=Integer,
    job_step=BigInteger,
)
# The job's steps before each attempt. A row's `job_step` is that plus its `attempt_step`.
ATTEMPTS = _table("attempts", run_id=String, attempt=Integer, start=BigInteger)
FINDINGS = _table(
    "findings",
    run_id=String,
    attempt=Integer,
    id=String,
    position=Integer,
    kind=String,
    severity=String,
    step=BigInteger,
    job_step=BigInteger,
    ranks=ARRAY(Integer),
    parameters=ARRAY(String),
    summary=String,
    advice=String,
    evidence=JSON,
    resolved=Boolean,
    caused_by=String,
    superseded=Boolean,
)
COVERAGE = _table(
    "coverage",
    run_id=String,
    ranks_expected=Integer,
    ranks_recorded=Integer,
    steps_compared=BigInteger,
    parameters=Integer,
    parameters_compared=Integer,
    not_checked=ARRAY(String),
)
LAYOUT = _table(
    "layout",
    run_id=String,
    attempt=Integer,
    position=Integer,
    model=String,
    parameter=String,
    role=String,
    reason=String,
    groups=ARRAY(Integer, dimensions=2),
)
# With step 0. `list` is the step's row in `checksum_lists`.
STEPS = _table(
    "steps",
    **_PROCESS,
    step=BigInteger,
    time=DateTime,
    seconds=Double,
    loss=Double,
    grad_norm=Double,
    overflow=Boolean,
    scale=Double,
    lr=Double,
    digest=String,
    list=BigInteger,
    attempt_step=BigInteger,
    model=String,
    losses=JSON,
)
# A step's checksums, once for all the ranks that agree on them.
CHECKSUM_LISTS = _table(
    "checksum_lists",
    run_id=String,
    list=BigInteger,
    step=BigInteger,
    names=String,
    content=String,
    digests=ARRAY(UBigInteger),
    norms=ARRAY(REAL),
)
# Each `parameters` event. `names` says which rows of `parameters` it lists.
PARAMETER_TABLES = _table("parameter_tables", **_PROCESS, version=Integer, names=String)
# Once for all the ranks that list the same. They name the positions of a checksum list.
PARAMETERS = _table(
    "parameters",
    run_id=String,
    names=String,
    position=Integer,
    model=String,
    parameter=String,
    shape=ARRAY(BigInteger),
    dtype=String,
    module=String,
    trainable=Boolean,
    optimizer=Integer,
    full_shape=ARRAY(BigInteger),
    offset=ARRAY(BigInteger),
    placements=ARRAY(String),
)
COLLECTIVES = _table(
    "collectives",
    **_PROCESS,
    step=BigInteger,
    process_group=String,
    seq=BigInteger,
    op=String,
    peer=Integer,
    attempt_step=BigInteger,
)
METRICS = _table(
    "metrics",
    **_PROCESS,
    step=BigInteger,
    train_step=BigInteger,
    time=DateTime,
    key=String,
    value=Double,
    source=String,
    attempt_step=BigInteger,
)
MEDIA = _table(
    "media",
    **_PROCESS,
    step=BigInteger,
    train_step=BigInteger,
    time=DateTime,
    key=String,
    kind=String,
    data=JSON,
    attempt_step=BigInteger,
)
CONSOLE = _table(
    "console",
    **_PROCESS,
    time=DateTime,
    train_step=BigInteger,
    number=BigInteger,
    stream=String,
    line=String,
    attempt_step=BigInteger,
)
SYSTEM = _table(
    "system", **_PROCESS, host=String, pid=BigInteger, time=DateTime, key=String, value=Double
)
# Each save, and each rename of one. `number` orders those of a process.
CHECKPOINTS = _table(
    "checkpoints",
    **_PROCESS,
    step=BigInteger,
    time=DateTime,
    path=String,
    bytes=BigInteger,
    attempt_step=BigInteger,
    number=BigInteger,
    renamed_to=String,
)
EVENTS = _table("events", **_PROCESS, time=DateTime, type=String, data=JSON)
