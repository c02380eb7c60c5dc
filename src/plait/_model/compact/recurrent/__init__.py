"""Recurrent, convolutional and linear-attention layers over the flat row. All of them are called recurrent here.

segments   Cuts the trie's paths into segments at their forks.
layers     Runs a layer on the segments, parents first.
states     Hands each segment the state that its parent ended with.
"""
