"""The release number, in one place."""

VERSION = "0.2.0"
