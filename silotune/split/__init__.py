"""MixGuard: U-shaped split learning over gRPC, and the attacks on it. None of it has a formal guarantee."""
