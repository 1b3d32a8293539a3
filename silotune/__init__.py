"""Silotune."""
