"""Turns traced primitives into operators over whole tensors, for any graph whose sizes are known."""
