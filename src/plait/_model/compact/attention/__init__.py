"""Attention over the flat row. A kernel carries it out, and `dispatch` puts that in the place of the model's own."""
