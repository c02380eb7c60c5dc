"""Attention over the flat row.

dispatch      Leads the model's attention to a kernel.
compiled      Makes the kernel one operation of a compiled layer.
kernels       Flash attention, SDPA and the model's own function, each over the flat row.
blocks        Cuts the row into padded blocks, for the last two.
masks         Makes the blocks' masks.
ready_made    Follows a mask that the model has made for the batch's shape, in which an image's tokens see each other.
regathering   Keeps the gathered copies out of the backward pass's memory.
"""
