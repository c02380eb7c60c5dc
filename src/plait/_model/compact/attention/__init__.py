"""Attention over the flat row.

dispatch      Leads the model's attention to a kernel.
compiled      Makes the kernel one operation of a compiled layer.
kernels       Flash attention, SDPA and the model's own function, each over the flat row.
blocks        Cuts the row into padded blocks, for the last two.
masks         Makes the blocks' masks.
regathering   Keeps the gathered copies out of the backward pass's memory.
"""
