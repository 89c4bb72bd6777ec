"""The operators that workers apply to the rows of a block."""
