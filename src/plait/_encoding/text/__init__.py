"""From text to token ids: the only code that touches a tokenizer.

A template or a chat renders a record as a `RenderedText`. `encode_texts` tokenizes each one whole, finds its slots by
their offsets, and cuts it by deleting tokens.
"""
