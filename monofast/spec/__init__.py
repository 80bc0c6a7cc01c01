"""Reads and checks what the user asks for. Nothing here knows about models or kernels."""
