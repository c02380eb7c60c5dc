"""Streams: the fields whose rows are tokens.

`stream` has what all of them share, and `names` the names of their stored arrays. `tokens` takes ready ids, with
the help of `token_columns` and `token_selection`. A stream of text takes these steps, which `rendered` runs:

1. A renderer, in `text` or `chat`, reads a record's columns and renders them as one text. `renderer` has its
   interface. `word_lists` and `languages` serve `text`.
2. `unique_rows` renders and tokenizes each different text once.
3. `token_rows` turns the tokens into stored arrays.
4. Each feature adds its own arrays, and later its entries in the batch: labels, type ids and offsets in `features`,
   and `masking`, `chunks` and `choices`.

A stream with random crops stores its whole text, and `crops` cuts each batch's rows before they are laid out.
"""
