"""From files and objects to records, in the columns that a spec reads.

    reading/   Reads a source into slices of plain records.
    adapters/  Turns a record in any known layout into a recipe's own columns.
    messages/  Brings a conversation's messages and tools into one form.
    images/    Reads an image's header now, and its pixels later. `file_access` says which files a record may name.

These serve all three, and the fields too: `records` reads a column or an id, `member_lists` reads a list such as a
record's passages, `unread` tells which unread columns matter, and `limits` bounds a record's size and nesting.
"""
