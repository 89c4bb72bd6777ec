"""Starts each system in its fastest measured configuration, independent of the case."""
