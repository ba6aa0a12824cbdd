"""The passes over layers, and their expansion into ops."""
