"""The fields of a spec. Each file holds a field's declaration, which users write, and the node that it compiles to."""

from plait._fields.answer import Answer
from plait._fields.chat import Chat
from plait._fields.group import Group
from plait._fields.masking import Masking
from plait._fields.positions import Positions
from plait._fields.tags import Tags
from plait._fields.take import Take
from plait._fields.text import Text
from plait._fields.tokens import Tokens
from plait._fields.value import Value

__all__ = ["Answer", "Chat", "Group", "Masking", "Positions", "Tags", "Take", "Text", "Tokens", "Value"]
