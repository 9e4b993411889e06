"""Profiles, benchmarks and the HTML report."""
