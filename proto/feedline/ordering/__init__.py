"""The order of a stream: which row of which block comes at which step."""
