"""Files on disks and in object stores, compression, and scratch space."""
