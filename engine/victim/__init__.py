"""Adapters that give every model under test the same input convention."""
