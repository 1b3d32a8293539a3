"""Attacks on a trained model, for whoever holds the records that it was trained on."""
