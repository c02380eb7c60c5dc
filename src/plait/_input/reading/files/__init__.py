"""Finding and opening files, on any file system.

finding    Turns the user's paths, globs and URLs into a list of files. Start here.
locations  Lists folders and matches globs.
choosing   Picks the data files of a folder or a glob.
splits     Keeps a folder's training and held-out files apart.
names      Reads a file's format, compression and partition from its path.
opening    Gives a file's bytes or text.
ranges     Reads a file a range at a time, for streaming. `web` makes those requests over HTTP.
lines      Finds the lines in a range, and counts those above it.
remote     Retries downloads, and keeps secrets out of messages.
"""
