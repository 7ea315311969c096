"""The inputs of the experiments: texts, vectors and benchmark prompts, read from disk or downloaded."""
