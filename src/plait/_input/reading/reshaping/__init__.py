"""What happens to a record after it is read. `steps` runs `map`, then `squad`, `renaming` and `sentences`."""
