"""The result schema, its storage and the metrics."""
