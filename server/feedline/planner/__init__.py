"""Decides where each operator runs, compiles the plan and computes its fingerprint."""
