"""Import paths of the first release, kept for the programs that use them. Nothing is defined here."""
