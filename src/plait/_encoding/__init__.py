"""From records to stored arrays, and from those to a batch."""
