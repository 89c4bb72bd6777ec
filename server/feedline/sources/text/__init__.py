"""The readers of text, JSON Lines and CSV."""
