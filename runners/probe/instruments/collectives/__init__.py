"""Process groups, and the collectives, sends and receives that a rank issues in them."""
