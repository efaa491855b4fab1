"""YAML recipes, their loader, and the demo corpus."""

from conf.loader import RecipeError

__all__ = ["RecipeError"]
