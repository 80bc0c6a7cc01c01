"""The modules: layers and networks built on the ops."""
