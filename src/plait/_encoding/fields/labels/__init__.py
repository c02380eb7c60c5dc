"""The fields that say something of a record (`value`) or of the tokens of a stream beside them (`tags`, `positions`).

`classes` numbers the names of classes, and `annotation` is the base of the fields that follow a stream's tokens.
"""
