"""Plans: compiled programs as plain data, which run without the compiler."""
