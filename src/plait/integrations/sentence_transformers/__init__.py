"""Train a sentence-transformers model on a prepared dataset or a mix, with that library's own trainer and losses.

args = SentenceTransformerTrainingArguments("out", batch_sampler=partial(Sampler, distinct=True, epochs=1))
trainer = SentenceTransformerTrainer(model, args, train_dataset=Records(data), data_collator=Collator(), loss=loss)
"""

from plait.integrations.sentence_transformers._collator import Collator
from plait.integrations.sentence_transformers._losses import Losses
from plait.integrations.sentence_transformers._padding import skip_padding
from plait.integrations.sentence_transformers._sampling import Records, Sampler

__all__ = ["Collator", "Losses", "Records", "Sampler", "skip_padding"]
