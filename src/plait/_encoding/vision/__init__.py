"""A model's processor, which is a tokenizer, an image processor and the rule that turns an image into tokens.

A chat template writes one *image token* for each image. The processor replaces it by the *image's text*, which depends
on the image's size, and then tokenizes the whole:

    User: <image>Why?    becomes    User: <fake><global-img><image><image><image><image><fake>Why?

plait does the same, and has no table of model families: the text comes from the processor's own code.

    probing   `tokenizer_of` proves on probe images that plait can follow a processor, and keeps what they showed.
    running   `Processor` runs that processor, for an image's text or for its pixels.
    stand_in  An image processor that works on shapes alone, so that an image's text costs no pixels.
    pixels    Makes a batch's pixel values, once for each different image.
"""
