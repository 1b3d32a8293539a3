"""Sampling, clipping, noise, accounting, the ledger and the policy."""
