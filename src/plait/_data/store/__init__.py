"""Columns on disk: the parts that workers write, their join, and the folder that holds a finished store."""
