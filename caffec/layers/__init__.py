"""What each layer type means."""
