"""Compiled decoders of the integer encodings that file formats use.

Importing Numba takes half a second, so these modules are imported where they are first needed.
"""
