"""The confidence study, built on the engine."""
