"""The two halves of gpu.py, and the models and batches that they share."""
