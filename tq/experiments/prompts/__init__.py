"""Tasks that are prompts and a score: `needle`, `longbench` and `ruler`."""
