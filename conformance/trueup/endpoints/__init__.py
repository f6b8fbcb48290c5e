"""`trueup verify --endpoint`: anyone's server, judged by the log-probabilities that it returns."""
