"""Divides a graph among several devices, and runs the partitions."""
