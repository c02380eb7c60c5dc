"""From text to token ids. This is the only package that runs a tokenizer.

Take the template "Q: {q} A: {a}", where `a` is an answer, the record {"q": "Why is it so?", "a": "Owls"}, and a limit
of 9 tokens. A `slot` holds the options of one column.

1. `template` fills in the record, and notes which characters each column filled. The result is a `RenderedText`, which
   `rendered` defines. A chat makes one too, and from here on both go the same way, which `encoding` drives.

       Q: Why is it so? A: Owls            q is characters 3 to 16, and a is 20 to 24

2. `tokenizing` tokenizes the text in one call, since its fragments would give other ids. If a column names a control
   token, such as `</s>`, `escaping` keeps that name ordinary text.
3. `token_row` adds the special tokens, and uses the offsets to find what made each token: template, column or answer.

       Q  :  Why  is  it  so  ?  A  :  Ow  ls
       t  t  c    c   c   c   c  t  t  a   a

4. `cutting` deletes tokens of the slots until the row fits, or makes windows of it. A field stores what is left.

       Q  :  Why  is  it  A  :  Ow  ls

`words` leads from the tokens back to the text's characters and words.

The other modules wrap the tokenizer. `tokenizer` makes a frozen copy of the user's, which `tokenizer_cache` keeps and
`exporting` writes out. `backend` runs the copy, with the help of `offsets`, `split_points` and `fast`, which
chooses between `fast_gigatoken` and `fast_tokie`.
"""
