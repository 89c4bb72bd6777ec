"""Computes the blocks of an opened pipeline."""
