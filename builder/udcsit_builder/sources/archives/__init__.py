"""Sources in tar and zip archives, and the spools that hold their frames during a build."""
