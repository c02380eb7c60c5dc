"""Conversations as people and providers save them, brought into one form."""
