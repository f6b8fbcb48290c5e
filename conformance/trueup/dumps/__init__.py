"""`trueup compare`: tensors that another engine dumped, against the reference."""
