"""Fields: each turns some columns of records into stored arrays, and some rows of those into entries of a batch.

A field, such as `Text("{query}", tokenizer)`, is a frozen declaration that users write. A spec compiles it to a node,
which does the work. Most files hold both: `streams/tokens.py` has `Tokens` and its `TokensNode`. `Text` and `Chat`
share the node in `streams/rendered.py`.

    field, custom    `Field`, the base of all fields, and the node that runs a user's own. `custom_calls`,
                     `custom_checks` and `custom_arrays` serve that node
    array, image     `Array` and `Image`, which are written as a user's field is
    node, compiling  What the engine asks of a node, and how a spec's fields become nodes
    items, reading   Records as a node sees them, and reading a column as texts, numbers or images
    deduplicator     Stores a row that recurs only once
    streams/         Rows of tokens: `Text`, `Chat` and `Tokens`
    labels/          What is said of a record or of its tokens: `Value`, `Tags`, `Positions` and `Answer`.
                     The `labels` of a chat or a text are not here, but in `streams/features.py`
    groups/          Lists of members: `Group` and `Take`
"""

from plait._encoding.fields.array import Array
from plait._encoding.fields.field import Field
from plait._encoding.fields.groups.group import Group
from plait._encoding.fields.groups.take import Take
from plait._encoding.fields.image import Image
from plait._encoding.fields.labels.positions import Answer, Positions
from plait._encoding.fields.labels.tags import Tags
from plait._encoding.fields.labels.value import Value
from plait._encoding.fields.streams.chat import Chat
from plait._encoding.fields.streams.masking import Masking
from plait._encoding.fields.streams.text import Text
from plait._encoding.fields.streams.tokens import Tokens

__all__ = [
    "Answer",
    "Array",
    "Chat",
    "Field",
    "Group",
    "Image",
    "Masking",
    "Positions",
    "Tags",
    "Take",
    "Text",
    "Tokens",
    "Value",
]
