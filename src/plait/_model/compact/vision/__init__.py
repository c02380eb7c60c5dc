"""Calls with images. A multimodal backbone embeds them as ever, and its tower and its text backbone each save work.

copies      Which of a call's images have the same pixels.
towers      Runs a vision tower once on each distinct image.
identities  Which cells of the text backbone's call hold the same token, or the same part of the same image.
fused_calls Reads what else that call has, such as positions in three dimensions, and tries the flat route with it.
"""
