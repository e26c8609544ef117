"""Imports Hugging Face folders, and reads the configs that lie beside any model."""
