"""The readers of Parquet and Arrow files."""
