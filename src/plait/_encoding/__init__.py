"""From records to stored arrays, and from those to a batch.

spec/      Runs a spec's fields over records, and over stored arrays. Start here.
fields/    Each field, and the node that does its work.
chat/      From messages to a rendered text.
text/      From a rendered text to token ids.
layouts/   Padding and packing.

`processors` turns an image processor, or a whole multimodal one, into plain data and back.
"""
