"""Ragged arrays and their kernels, columns, the hash and the errors: what every other layer stands on."""
