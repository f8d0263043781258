"""Gets the probe's calls into the job's code, unseen and unable to harm it."""
