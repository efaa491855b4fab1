"""The commands, and the code that builds a run from a recipe. None of it is meant to be imported."""
