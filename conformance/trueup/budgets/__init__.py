"""Every error budget, each with its derivation. docs/method.md explains the approach."""
