"""Conversations as people and providers save them, brought into one form.

    messages   `read_messages` turns a conversation into `Message`s. Start here. It uses, in this order:
    providers  Rewrites each provider's own messages in OpenAI's chat form.
    blocks     Sorts a message's content blocks into text, reasoning, calls and results.
    images     Finds the images among those blocks.
    nulls      Removes the nulls that Arrow adds to a call's arguments.
    metadata   Reads a message's role, and whether the message is to be learnt.
    tools      Reads a message's tool calls.

`schemas` reads the tools that a conversation declares, and `image_columns` gives it the images of a column.
"""
