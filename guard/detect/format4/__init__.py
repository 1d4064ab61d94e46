"""The questions that version 0.4.0 asked, and the way that it judged the answers.

Saved answers are keyed by the exact pixels that were sent, so reading them takes the search that sent them.
Nothing here may change what it asks. New scans never come here, whichever detector they use.
"""
