"""Which rows come when, and their delivery as batches."""
