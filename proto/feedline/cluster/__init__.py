"""A host's view of the workers: membership, connections and block assignment."""
