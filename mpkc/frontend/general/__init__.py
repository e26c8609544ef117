"""From traced primitives to operators over whole tensors, for any graph whose sizes are known."""
