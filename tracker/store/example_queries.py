"""Example queries, for the docs and the dashboard's SQL page."""

_LATEST_LOSSES = """\
WITH losses AS (
    FROM steps WHERE run_id = (SELECT arg_max(run_id, started_at) FROM runs) AND loss IS NOT NULL
    -- Of several models, as in a GAN, the one that was updated last.
    QUALIFY model IS NOT DISTINCT FROM last(model ORDER BY attempt, step) OVER (PARTITION BY rank)
)"""

# By title.
EXAMPLES = {
    "The best run for each config, whatever its seed": """\
SELECT json_merge_patch(config, '{"seed": null}') AS settings,
    arg_min(name, final_loss) AS best, min(final_loss) AS loss
FROM runs
WHERE status = 'finished' AND isfinite(final_loss)
GROUP BY ALL ORDER BY loss""",
    "The first step at which ranks diverged, in runs where each holds the whole model": """\
SELECT run_id, attempt, min(job_step) AS step FROM findings
WHERE kind = 'replica_desync' AND severity <> 'info'
    AND run_id NOT IN (SELECT run_id FROM layout WHERE role = 'shard')
GROUP BY ALL ORDER BY ALL""",
    "The parameters whose replicas diverged first in the latest run, under any layout": """\
SELECT attempt, model, parameter, min(job_step) AS step
FROM (
    SELECT run_id, attempt, job_step, unnest(parameters) AS parameter FROM findings
    WHERE kind IN ('replica_desync', 'tied_weight_desync') AND severity <> 'info'
) JOIN layout USING (run_id, attempt, parameter)
WHERE run_id = (SELECT arg_max(run_id, started_at) FROM runs)
GROUP BY ALL ORDER BY step, parameter""",
    "Overflows per rank": """\
SELECT run_id, rank, count(*) AS overflows, min(job_step) AS first_step
FROM steps WHERE overflow
GROUP BY ALL ORDER BY overflows DESC, run_id, rank""",
    "The hosts that findings name most often": """\
SELECT host, count(DISTINCT (run_id, id)) AS findings
FROM (SELECT run_id, attempt, id, unnest(ranks) AS rank FROM findings WHERE severity <> 'info')
JOIN ranks USING (run_id, attempt, rank)
GROUP BY host ORDER BY findings DESC, host""",
    "The root cause in each run that has one": """\
SELECT name, kind, job_step AS step, ranks, findings.summary
FROM findings JOIN runs USING (run_id)
WHERE position = 1 AND severity <> 'info'
ORDER BY started_at DESC""",
    "The latest run's loss, with its spread over ranks": f"""\
{_LATEST_LOSSES}
SELECT attempt, job_step AS step, avg(loss) AS mean, min(loss) AS low, max(loss) AS high
FROM losses
GROUP BY ALL ORDER BY attempt, step""",
    "The latest run's loss as one curve across its restarts": f"""\
{_LATEST_LOSSES}
SELECT job_step, arg_max(loss, attempt) AS loss
FROM (SELECT attempt, job_step, avg(loss) AS loss FROM losses GROUP BY ALL)
GROUP BY job_step ORDER BY job_step""",
    "Where the loss first stopped being finite": """\
SELECT run_id, attempt, rank, min(job_step) AS step
FROM steps WHERE NOT isfinite(loss)
GROUP BY ALL ORDER BY run_id, attempt, step, rank""",
    "Step time per run": """\
SELECT run_id, name, median(step_time) AS median_seconds, max(step_time) AS longest
FROM steps JOIN runs USING (run_id)
GROUP BY ALL ORDER BY median_seconds DESC, name""",
    "The last value of every metric, a column each": """\
PIVOT (SELECT run_id, key, value, (attempt, step, -rank) AS moment FROM metrics)
ON key USING arg_max(value, moment)
GROUP BY run_id ORDER BY run_id""",
    "Peak memory per rank": """\
SELECT run_id, rank, max(value) / 2 ** 30 AS gib
FROM system WHERE key = 'memory_bytes' AND rank IS NOT NULL
GROUP BY ALL ORDER BY gib DESC""",
    "Warnings that ranks printed": """\
SELECT run_id, line, list(DISTINCT rank ORDER BY rank) AS ranks
FROM console WHERE line ILIKE '%warning%'
GROUP BY ALL ORDER BY run_id, line""",
}
