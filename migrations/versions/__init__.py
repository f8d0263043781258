"""One module per revision, written by hand: the dialect cannot reflect tables."""
