"""Small transformers on real data, under each kind of parallelism, with faults to inject."""
