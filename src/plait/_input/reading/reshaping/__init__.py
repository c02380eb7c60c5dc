"""What happens to a record after it is read and has gone through `map`: `squad`, then `renaming`, then `sentences`."""
