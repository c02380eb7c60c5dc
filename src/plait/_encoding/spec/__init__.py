"""The spec: its fields compiled into one way from records to stored arrays, and one from those to a batch.

spec, declaration, compiled    `Spec`, the arguments that it was made with, and the nodes that it compiles to
encoders                       Records in, arrays out. `unread` checks what no field read, `classes` finds classes
rows, assembling, batch        Arrays in, a `Batch` out. `added` has the values that `with_values` adds to it
label_values, label_stream     Those with an entry for each label, and the stream whose labels they follow
rebuilding                     Knows a batch again after another library has copied it
collating                      Both ways at once, in memory
saving                         A spec as JSON
custom_code, custom_probe      What tells whether a user's own field has changed
"""

from plait._encoding.spec.batch import Batch
from plait._encoding.spec.spec import Spec

__all__ = ["Batch", "Spec"]
