"""The threat model: the norm that bounds a perturbation, and where in the input pipeline it is added."""
