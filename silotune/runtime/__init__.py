"""Ways to run the two apps. The only folder that may touch Flower's internals."""
