"""A store: named arrays in a folder, which are written once and then memory-mapped.

Workers write `parts`. `joining` streams those into one array for each name, `folder` writes the arrays as a snapshot
and switches the `manifest` to it, and `store` opens it. `leases` keep a snapshot while it is read. `cache` lists the
stores that `prepare` keeps for itself, and finds one that holds tokens which a new store needs. `spill` has the
temporary files of values that may not fit in memory.

A store can also be read a piece at a time, from any file system: `ranged` reads its files, `pages` has the checksums
for such pieces, and `paged` reads rows of its arrays.
"""
