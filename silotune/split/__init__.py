"""MixGuard: split learning over gRPC, and the attacks that test it."""
