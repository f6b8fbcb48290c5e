"""A serving engine in torch and Triton."""
