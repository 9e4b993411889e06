"""Observes a run's tensors, and writes them to a dump directory."""
