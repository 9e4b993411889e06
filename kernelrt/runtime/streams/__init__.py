"""Streams, events, and the runs that are queued on them."""
