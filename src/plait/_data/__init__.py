"""Encoded records on disk, and views of them."""
