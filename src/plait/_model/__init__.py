"""What plait needs to know about a transformers model, and to do to it. These modules import torch."""
