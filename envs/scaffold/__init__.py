"""`toolgym new NAME`: a package with a working environment to start from."""
