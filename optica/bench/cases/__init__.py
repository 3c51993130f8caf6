"""The benchmark cases. Each module has a `get_*_cases` function that maps names to factories."""
