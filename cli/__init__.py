"""The command-line interface: argument parsing and terminal output."""
