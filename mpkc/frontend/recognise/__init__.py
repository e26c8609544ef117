"""From traced primitives to operators over rows, by what they compute."""
