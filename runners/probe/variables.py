"""The names that the supervisor and the probe share."""

PACKAGE = "_tracker_probe"  # what the probe is called inside a job

# Environment variables that the user may set.
OFF = "TRACKER_OFF"  # instruments to switch off, separated by commas
KERNEL = "TRACKER_KERNEL"  # "torch" for no kernel at all; "triton" for that one, with no self-test
MODULE_OUTPUTS = "TRACKER_MODULE_OUTPUTS"
RECORD = "TRACKER_RECORD"  # where `tracker hook` has run: 1, or options of `tracker run`
NOTIFY = "TRACKER_NOTIFY"  # addresses to notify, separated by spaces
NOTIFY_ON = "TRACKER_NOTIFY_ON"

# From the supervisor, or `tracker.init`, to the job.
RUN_FOLDER = "TRACKER_RUN_FOLDER"  # where the logs go; recording is on where this is set
SHARED_FOLDER = "TRACKER_SHARED_FOLDER"  # where the logs go from a host that lacks the spool
GIVEN = "TRACKER_GIVEN"  # the fields that the command line gave, which the script leaves alone
SHARDS_NAMED = "TRACKER_SHARDS_NAMED"  # set with `--shards`
UNSUPERVISED = "TRACKER_UNSUPERVISED"  # set by `init`, for its process and the children
NODE = "TRACKER_NODE"  # the supervisor's key, in a run that may have several
FIRST_ATTEMPT = "TRACKER_FIRST_ATTEMPT"  # with it: the number of attempts in earlier launches
RELAY = "TRACKER_RELAY"  # how a task of `srun` gets a supervisor on its own node
SWEEP = "TRACKER_SWEEP"  # a `SweepSettings`, so that each trial gets a run

# From a process of the job to its children.
RANK_TAKEN = "TRACKER_RANK_TAKEN"  # RANK is not theirs
ROUND = "TRACKER_ROUND"  # the round of torchrun's rendezvous
TRIAL = "TRACKER_TRIAL"  # the label of the trial that it is in
DECLARED = "TRACKER_DECLARED"  # its pid, while it is between `init` and `finish`

# Files in a run's folder.
DETAIL_WANTED = "detail-wanted"  # touched when an alarm appears
CUT = ".cut"  # ends the name of an empty file beside a log that cannot be written
WARNED = "warned"  # made by the one process that warns of lost events
SPOKEN_FOR = "described"  # the keys that rank 0 has described
