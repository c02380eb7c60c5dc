"""Running a batch through a transformers model. Only `check_packing` and `compact` can be imported without torch.

Reading a model and a call:
    anatomy        A model's backbones and heads, and what its config says of attention.
    ranks          The other ranks, and whether a model is sharded over them.
    packs          Whether a call holds packed sequences.
    images         Whether it holds images, and what they change about positions and packs.
    padding        Where a call's padding is, and whether the model's head would read it.
Changing how a call runs:
    forwards       Replacing a module's `forward`.
    buckets        Running rows in buckets of similar length.
    repeats        Projecting repeated rows only once.
Checking that a result is right:
    trials         Comparing a run on a few tokens with the plain run, up to measured rounding.
    pack_trial     Such a trial of a pack against its sequences alone.
    guard          Refusing a call that a trial shows to be wrong.
What users call:
    check_packing  Whether a model keeps packed sequences apart, and with which layout.
    compact        Computing each distinct token once.
"""
