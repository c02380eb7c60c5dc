"""Groups: a list of members for each record, such as a query's passages.

`members` reads the lists from the records, and looks members up in a `table` by their `ids`. `group` encodes and stores
every member as a candidate. In each epoch, `candidates` draws some of them by the rules of each `take`. `positives`
keeps a known positive from counting as a negative.
"""
