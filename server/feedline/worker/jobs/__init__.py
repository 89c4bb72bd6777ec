"""The pipelines that a worker serves, and the jobs that are open on them."""
