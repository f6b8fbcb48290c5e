"""`trueup verify`: a whole checkpoint in the engine, against the reference. docs/models.md describes the checks."""
