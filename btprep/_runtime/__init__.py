"""Internal plumbing for every part: settings, files, processes, random streams and compiling."""
