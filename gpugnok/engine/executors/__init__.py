"""Running ops on the CPU and on devices."""
