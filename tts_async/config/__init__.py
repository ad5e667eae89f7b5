"""Job configuration: from a TOML file to validated, immutable settings and prompt templates."""
