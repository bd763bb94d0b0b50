"""One entry point per command."""
