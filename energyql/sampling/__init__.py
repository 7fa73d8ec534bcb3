"""One kernel a file, and their composition."""
