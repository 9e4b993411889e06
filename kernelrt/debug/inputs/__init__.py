"""Resolves models, and reads or generates their inputs."""
