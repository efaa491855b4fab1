"""Training, scoring and exporting the models of a CosyVoice checkout, from its own YAML."""
