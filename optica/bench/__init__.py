"""The benchmarks of `optica bench`. A case is either checked and timed, or counted."""
