"""Train a sentence-transformers model on a prepared dataset or a mix, with that library's own trainer and losses.

    args = SentenceTransformerTrainingArguments("out", batch_sampler=partial(Sampler, distinct=True, epochs=1))
    SentenceTransformerTrainer(model, args, train_dataset=Records(data), data_collator=Collator(), loss=loss).train()

- `_library` lists what plait needs of sentence-transformers, and checks it.
- `_checks` refuses a trainer or a model that would not do what the spec says.
- `_sampling` plans and builds the batches.
- `_collator` turns a batch into the columns that a loss takes, and chooses the loss.
- `_padding` runs a model with less padding.
"""

from plait.integrations.sentence_transformers._collator import Collator, Losses
from plait.integrations.sentence_transformers._padding import skip_padding
from plait.integrations.sentence_transformers._sampling import Records, Sampler

__all__ = ["Collator", "Losses", "Records", "Sampler", "skip_padding"]
