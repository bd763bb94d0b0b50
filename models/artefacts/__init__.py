"""Bundled priors, demo model and demo data. README.md lists the command that generated each file."""
