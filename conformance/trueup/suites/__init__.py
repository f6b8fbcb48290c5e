"""The conformance suites. They live in the package, so that an installed trueup runs them."""
