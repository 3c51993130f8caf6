// Compiled once for each set of flags. The standard headers are most of a kernel's compile time.
#include <ptx.cuh>
