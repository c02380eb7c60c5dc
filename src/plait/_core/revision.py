"""The revision of plait's encoding: the rules by which records become columns.

A mended rule raises it. It is part of a store's key, so `prepare` then builds afresh, and leaves the earlier store be.
"""

REVISION = 3
