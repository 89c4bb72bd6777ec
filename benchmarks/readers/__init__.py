"""The file readers: large files, many files, and each format beside a peer."""
