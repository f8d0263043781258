"""The first schema."""

from alembic import op

revision = "0001"
down_revision = None

_TABLES = {
    "store": """
        generation VARCHAR, home VARCHAR, views VARCHAR
    """,
    "imports": """
        run_id VARCHAR, signature VARCHAR, settled BIGINT, status VARCHAR, live BOOLEAN,
        assessment VARCHAR, layout VARCHAR, problem VARCHAR
    """,
    "logs": """
        run_id VARCHAR, log VARCHAR, position BIGINT, attempt INTEGER, rank INTEGER,
        host VARCHAR, pid BIGINT, names VARCHAR, width INTEGER, tables INTEGER, lines BIGINT
    """,
    "shared": """
        run_id VARCHAR, names VARCHAR[], lists BIGINT
    """,
    "segments": """
        run_id VARCHAR, table_name VARCHAR, path VARCHAR, crc BIGINT, revision VARCHAR
    """,
    "assessments": """
        run_id VARCHAR, json BLOB
    """,
    "runs": """
        run_id VARCHAR, name VARCHAR, project VARCHAR, "group" VARCHAR, status VARCHAR,
        started_at TIMESTAMP, ended_at TIMESTAMP, exit_code INTEGER, attempts INTEGER,
        world_size INTEGER, steps BIGINT, final_loss DOUBLE, layout VARCHAR, errors INTEGER,
        warnings INTEGER, tags VARCHAR[], notes VARCHAR, archived BOOLEAN, command VARCHAR[],
        config JSON, summary JSON, provenance JSON
    """,
    "ranks": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, host VARCHAR, pid BIGINT, device VARCHAR,
        steps BIGINT, exit_code INTEGER
    """,
    "findings": """
        run_id VARCHAR, attempt INTEGER, id VARCHAR, position INTEGER, kind VARCHAR,
        severity VARCHAR, step BIGINT, job_step BIGINT, ranks INTEGER[], parameters VARCHAR[],
        summary VARCHAR, advice VARCHAR, evidence JSON, resolved BOOLEAN, caused_by VARCHAR
    """,
    "coverage": """
        run_id VARCHAR, ranks_expected INTEGER, ranks_recorded INTEGER, steps_compared BIGINT,
        parameters INTEGER, parameters_compared INTEGER, not_checked VARCHAR[]
    """,
    "layout": """
        run_id VARCHAR, attempt INTEGER, position INTEGER, model VARCHAR, parameter VARCHAR,
        role VARCHAR, reason VARCHAR, groups INTEGER[][]
    """,
    "steps": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT, job_step BIGINT,
        time TIMESTAMP, seconds DOUBLE, loss DOUBLE, grad_norm DOUBLE, overflow BOOLEAN,
        scale DOUBLE, lr DOUBLE, digest VARCHAR, list BIGINT
    """,
    "checksum_lists": """
        run_id VARCHAR, list BIGINT, step BIGINT, names VARCHAR, content VARCHAR,
        digests UBIGINT[], norms FLOAT[]
    """,
    "parameter_tables": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, version INTEGER, names VARCHAR
    """,
    "parameters": """
        run_id VARCHAR, names VARCHAR, position INTEGER, model VARCHAR, parameter VARCHAR,
        shape BIGINT[], dtype VARCHAR, module VARCHAR, trainable BOOLEAN, optimizer INTEGER,
        full_shape BIGINT[], "offset" BIGINT[], placements VARCHAR[]
    """,
    "collectives": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT, process_group VARCHAR,
        seq BIGINT, op VARCHAR, peer INTEGER
    """,
    "metrics": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT, train_step BIGINT,
        time TIMESTAMP, key VARCHAR, value DOUBLE, source VARCHAR
    """,
    "media": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT, train_step BIGINT,
        time TIMESTAMP, key VARCHAR, kind VARCHAR, data JSON
    """,
    "console": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, time TIMESTAMP, train_step BIGINT,
        number BIGINT, stream VARCHAR, line VARCHAR
    """,
    "system": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, host VARCHAR, pid BIGINT, time TIMESTAMP,
        key VARCHAR, value DOUBLE
    """,
    "checkpoints": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT, time TIMESTAMP,
        path VARCHAR, bytes BIGINT
    """,
    "events": """
        run_id VARCHAR, attempt INTEGER, rank INTEGER, time TIMESTAMP, type VARCHAR, data JSON
    """,
}


def upgrade() -> None:
    for name, columns in _TABLES.items():
        op.execute(f"CREATE TABLE internal.{name} ({columns})")
