"""What every part needs and no user sees: settings, files, processes, random streams and compiling."""
