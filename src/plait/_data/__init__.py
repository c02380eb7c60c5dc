"""Encoded records on disk or as they are read, and views and mixes of them. `prepare` and `load` are the ways in."""
