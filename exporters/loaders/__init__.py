"""One loader per framework, and subprocess isolation."""
