"""Recognises a decoder, as operators over the tokens of a step."""
