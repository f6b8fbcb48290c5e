"""`trueup faults`: how many planted faults the suites catch, beside the peers' rules. docs/reference/detection.md."""
