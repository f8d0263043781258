"""One run on many machines: how its nodes find each other, and how their logs come together."""
