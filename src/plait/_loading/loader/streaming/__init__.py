"""Batches of data that is read as it goes.

A rank holds a *block* of slices from places far apart, and reads the next block ahead. In each *round* it draws a
*pool* of rows from what it holds, plans those as a dataset's rows are planned, and delivers the batches. Every rank
keeps the same *ledger* of who holds what, so any rank can save the state by itself. A *lap* is one time through a
dataset: an epoch has one of each, unless weights make the datasets go round at their own pace.

source, state     The loader's side, and a ledger as a saved state
changes, matching How a saved run differs from today's, and which of its shards are still there
passes, round     Round after round, in step with the other `ranks`
ledger, dealing   Who holds what, and how slices are handed out
reading, held     Slices on their way in, and their rows once they are there
workers           What other processes do for it
shares, pool      How much of each dataset comes when, and a round's batches on one rank
"""
