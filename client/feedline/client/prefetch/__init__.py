"""Plans steps and fetches their rows ahead of the trainer."""
