"""Turns fetched rows into padded batches, and puts them on devices."""
