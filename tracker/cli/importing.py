from tracker.cli.import_export import import_command as command  # noqa: F401  # TRANSITION
