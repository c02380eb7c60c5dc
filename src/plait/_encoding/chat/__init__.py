"""From a conversation to a rendered text, under any chat template.

plait knows no model families. It learns what it needs of a template by rendering small, made-up chats: `forms` finds
the shapes of data that the template takes, and `grammar` how it opens and closes a turn. A record is rendered twice,
the second time with `marks` around its texts. Those show where each text stands, from which its `turns` and `exchanges`
follow, and its `drops`: the texts that the template dropped.
"""
