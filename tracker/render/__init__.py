"""Every way of showing a conclusion: text, tables, figures and the report."""
