"""A subclass of transformers' Trainer that takes plait's datasets.

It is built in three layers: `ExactEpochs` feeds the loop, `WeightedLoss` makes the loss, and `Trainer` is the rest.

- `hooks` lists what plait needs of transformers and accelerate, and checks it.
- `arguments` turns the training arguments into a loader's options, or refuses them.
- `data_checks` refuses a dataset that was prepared for another model.
- `distinct_budget` refuses a run that would compute more than its budget of distinct tokens.
- `epochs` runs epochs that differ in length, and saves and restores the loader.
- `batch_checks` refuses a batch that the model would misread.
- `default_loss` calls the model where the user gave no `loss_fn`.
- `loss` weights each batch's loss by its targets.
- `evaluation` gathers losses and predictions, and generates.
- `specs` saves the spec with the model.
- `trainer` has the public class.
"""

from plait.integrations._trainer.trainer import Trainer

__all__ = ["Trainer"]
