"""The ServerApp: rounds, quorum, checkpoints and the run folder."""
