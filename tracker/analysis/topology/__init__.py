"""Works out which parameters are replicas of each other, and notices when they diverge.

`inference.Topology` is what detectors ask, and `layout.Layout` puts it into words.
"""
