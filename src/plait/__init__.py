"""Raw text records in, exact and reproducible batches out."""
