"""Metrics, scorers, noisy scores and the statistics of attacks."""
