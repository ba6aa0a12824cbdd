"""The cases. Every module here is gathered into the table."""
