"""Describes what a model is: its layers and activations, read from its modules."""
