"""Job specs, run records and the launcher that gives each run a process."""
