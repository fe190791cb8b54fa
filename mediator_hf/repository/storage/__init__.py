"""Write, read and verify the files of a repository."""
