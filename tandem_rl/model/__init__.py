"""The decoder, its attention, its place on the devices and the memory that it needs."""
