"""The mechanisms, with their sampling, clipping, noise and accounting; the ledger, the policy and the masks."""
