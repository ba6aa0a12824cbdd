"""The passes that turn a parsed net into a program."""
