"""Distribution of a run over Ray actors."""
