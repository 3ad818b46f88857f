"""Infrastructure for all other packages: arguments, settings, workers, devices, memory, progress and the model hub."""
