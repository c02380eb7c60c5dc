"""Recurrent, convolutional and linear-attention layers over the flat row. All of them are called recurrent here."""
