"""Decides which block is computed next, and stores the computed ones.

Everything here belongs to the front process's event loop, so nothing is locked.
"""
