"""Views of what the probe sees of training."""

from tracker.store.view import Column, View
from tracker.store.views.keys import JOB_STEP, MODEL, PARAMETER, PROCESS, TIME, placed

_STEP_OR_START = Column(
    "step", "BIGINT", "As in `steps`; the weights are those after it, and 0 is the start."
)

STEPS = View(
    "steps",
    "A row per rank and update. Models that take turns, as in a GAN, share a `job_step`.",
    placed("internal.all_steps") + " WHERE step > 0",
    (
        *PROCESS,
        Column("step", "BIGINT", "The rank's updates, applied or skipped, from 1 in each attempt."),
        JOB_STEP,
        TIME,
        Column("step_time", "DOUBLE", "Seconds since the step before.", "seconds"),
        Column("loss", "DOUBLE", "Unscaled, summed over the step's backward passes."),
        Column("grad_norm", "DOUBLE", "Before clipping, where that can be seen."),
        Column("overflow", "BOOLEAN", "Whether the gradient scaler skipped it; null without one."),
        Column("loss_scale", "DOUBLE", "The gradient scaler's scale.", "scale"),
        Column("lr", "DOUBLE", "The first parameter group's learning rate."),
        Column("model", "VARCHAR", "The model that it updated, or that model's part."),
        Column("losses", "JSON", "By model, where it updated several with a loss each."),
    ),
)

CHECKSUMS = View(
    "checksums",
    "A row per rank, recorded step and parameter.",
    # Unnested before the join, so that a filter on the parameter runs once for all replicas.
    placed("(SELECT run_id, attempt, rank, step, attempt_step, list FROM internal.all_steps)")
    + """
    JOIN (
        SELECT run_id, step, list, model, parameter, bits, norm
        FROM (
            SELECT run_id, step, list, names, unnest(range(len(digests))) AS position,
                unnest(digests) AS bits, unnest(norms) AS norm
            FROM internal.all_checksum_lists
        ) JOIN internal.all_parameters USING (run_id, names, position)
    ) USING (run_id, step, list)""",
    (
        *PROCESS,
        _STEP_OR_START,
        MODEL,
        PARAMETER,
        Column("digest", "VARCHAR", "Of the rank's shard, exact.", "printf('%016x', bits)"),
        Column("norm", "DOUBLE", "The L2 norm of the rank's shard.", "norm::DOUBLE"),
        JOB_STEP,
    ),
)

MODEL_CHECKSUMS = View(
    "model_checksums",
    "A row per rank and step, even where `checksums` is thinned. The fast way to compare ranks.",
    placed("internal.all_steps") + " WHERE digest IS NOT NULL",
    (*PROCESS, _STEP_OR_START, Column("digest", "VARCHAR", "Of all the rank's weights."), JOB_STEP),
)

PARAMETERS = View(
    "parameters",
    "A row per rank and parameter, as it was last seen.",
    """internal.all_parameter_tables JOIN internal.all_parameters USING (run_id, names)
    QUALIFY 1 = row_number() OVER (
        PARTITION BY run_id, attempt, rank, model, parameter ORDER BY version DESC, position)""",
    (
        *PROCESS,
        MODEL,
        PARAMETER,
        Column("position", "INTEGER", "Its place among the rank's parameters, from 0."),
        Column("shape", "BIGINT[]", "Of the rank's shard."),
        Column("dtype", "VARCHAR", "Such as bfloat16."),
        Column("module", "VARCHAR", "The class of the module that owns it."),
        Column("trainable", "BOOLEAN", "Whether it requires a gradient."),
        Column("optimizer", "INTEGER", "The optimizer that holds it, from 0."),
        Column("full_shape", "BIGINT[]", "Of the whole tensor, for a DTensor."),
        Column("shard_offset", "BIGINT[]", "Where the shard starts in it.", '"offset"'),
        Column("placements", "VARCHAR[]", "Per mesh axis: replicate, partial or shard:<dim>."),
    ),
)

COLLECTIVES = View(
    "collectives",
    "A row per recorded collective: of the first steps, and before a stall, an error or an exit.",
    placed("internal.all_collectives"),
    (
        *PROCESS,
        Column("step", "BIGINT", "The step that it was called in."),
        Column("process_group", "VARCHAR", "The group's name."),
        Column("seq", "BIGINT", "Its number in that group."),
        Column("op", "VARCHAR", "Such as all_reduce or send."),
        Column("peer", "INTEGER", "The other global rank of a send or a receive."),
        JOB_STEP,
    ),
)
