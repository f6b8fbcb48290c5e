"""Speculation. A proposer guesses tokens, an ordinary step scores them, and the commit keeps those that hold."""
