"""The passes that add the backward pass and the update."""
