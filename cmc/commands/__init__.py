"""The command line, the run folder and everything that prints."""
