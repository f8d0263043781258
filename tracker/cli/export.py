from tracker.cli.import_export import export_command as command  # noqa: F401  # TRANSITION
