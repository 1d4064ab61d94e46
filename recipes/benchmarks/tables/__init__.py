"""Write the docs' tables from the raw results."""
