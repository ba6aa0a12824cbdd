"""The passes that make a graph cheaper without changing its results."""
