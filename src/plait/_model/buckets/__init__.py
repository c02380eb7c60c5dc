"""Running padded rows in a few buckets by length, for `ops.apply` and `compact`."""
