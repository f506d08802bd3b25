"""How far apart two results may be, as relative errors."""

# Two runs in one process that are closer than this gave the same result.
UNCHANGED = 1e-5
# What float32 may cost an output, and a logged number, on any hardware.
OUTPUT_LIMIT = 1e-4
METRIC_LIMIT = 1e-3
# Beyond that, an error may be this many times what noise or other random numbers cause in a replay.
MARGIN = 3
# A wider limit would excuse another function as well. An error beyond it is never a pass, whatever explains it.
WIDEST_FOR_ROUNDING = 0.1
# Of an output that is made from other random numbers, only the norm can be compared. This is the widest limit for that.
WIDEST_FOR_SAMPLING = 0.25
