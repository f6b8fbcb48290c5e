"""Page accounting and prefix lookup, as host integers. The tensors are in `trueup_engine.pools`."""
