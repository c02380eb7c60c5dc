"""From files and objects to records, in the columns that a spec reads."""
