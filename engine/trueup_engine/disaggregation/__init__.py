"""One engine computes a prompt's keys and recurrent state, and another decodes from them. docs/disaggregation.md."""
