"""The command line. Each module here registers its actions when `main` imports it."""
