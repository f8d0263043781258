"""Memory and disks that fill as training goes on."""
