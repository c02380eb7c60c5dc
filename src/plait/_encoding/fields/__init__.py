"""The fields of a spec. Each file holds a field's declaration, which users write, and the node that it compiles to."""

from plait._encoding.fields.answer import Answer
from plait._encoding.fields.chat import Chat
from plait._encoding.fields.group import Group
from plait._encoding.fields.masking import Masking
from plait._encoding.fields.positions import Positions
from plait._encoding.fields.tags import Tags
from plait._encoding.fields.take import Take
from plait._encoding.fields.text import Text
from plait._encoding.fields.tokens import Tokens
from plait._encoding.fields.value import Value

__all__ = ["Answer", "Chat", "Group", "Masking", "Positions", "Tags", "Take", "Text", "Tokens", "Value"]
