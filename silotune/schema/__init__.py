"""Models of everything that is stored or sent."""
