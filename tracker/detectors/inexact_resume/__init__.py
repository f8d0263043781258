"""Training that goes on from other weights, optimizer state or data than were saved."""
