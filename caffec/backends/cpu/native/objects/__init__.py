"""Links a schedule into an object file for C programs, as the loader links one into this process."""
