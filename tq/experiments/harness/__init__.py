"""What the experiments share: settings, run folders, result files, statistics and running a model."""
