"""What every other package uses: ragged arrays, hashes, random orders, errors and notes."""
