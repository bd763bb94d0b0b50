"""One run: resume checks, stages and output files."""
