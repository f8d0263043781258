"""The names that the supervisor and the probe share."""

PACKAGE = "_tracker_probe"  # what the probe is called inside a job
RUN_FOLDER = "TRACKER_RUN_FOLDER"  # where the logs go; recording is on where this is set
OFF = "TRACKER_OFF"  # instruments to switch off, separated by commas
KERNEL = "TRACKER_KERNEL"  # "torch" for no kernel at all; "triton" for that one, without its proof
RANK_TAKEN = "TRACKER_RANK_TAKEN"  # tells a rank's children that RANK is not theirs
NODE = "TRACKER_NODE"  # the supervisor's key, in a run that may have several
FIRST_ATTEMPT = "TRACKER_FIRST_ATTEMPT"  # with it: the number of attempts in earlier launches
ROUND = "TRACKER_ROUND"  # the round of torchrun's rendezvous
RELAY = "TRACKER_RELAY"  # how a task of `srun` gets a supervisor on its own node
DETAIL_WANTED = "detail-wanted"  # a file in the run's folder, touched when an alarm appears
SHARED_FOLDER = "TRACKER_SHARED_FOLDER"  # where the logs go from a host that lacks the spool
CUT = ".cut"  # ends the name of an empty file beside a log that cannot be written
WARNED = "warned"  # a file in the run's folder, made by the one process that warns of lost events
SWEEP = "TRACKER_SWEEP"  # what the supervisor tells the job, so that each trial gets a run
TRIAL = "TRACKER_TRIAL"  # the label of the trial that a process's parent was in
DECLARED = "TRACKER_DECLARED"  # the pid of a process that is between `init` and `finish`
SPOKEN_FOR = "described"  # a file in the run's folder: the keys that rank 0 has described
