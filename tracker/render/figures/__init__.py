"""Charts and HTML panels, as plain functions that the dashboard and the report share."""
