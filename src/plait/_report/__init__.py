"""`inspect`: what a model will see of a dataset, gathered once into plain data and shown as text, JSON or a page.

report                      `inspect` opens the data, and returns a `Report`
gathering                   Fills a dataset's report, and words its findings
scopes                      Finds the stored rows that some records have in each field
measuring, batching         The figures of the whole dataset, and what each way of batching wastes
views, custom_fields        Some records and a batch, for built-in fields and a user's own. `tokens` spells ids
images                      A record's images, with thumbnails
contents                    The plain data that all of this yields
wording, terminal, page     Show that data as text or as HTML
"""

from plait._report.report import Report, inspect, make_report, print_batch

__all__ = ["Report", "inspect", "make_report", "print_batch"]
