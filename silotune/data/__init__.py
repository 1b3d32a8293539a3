"""Files to records to tokens, partitions, and the synthetic demo corpus."""
