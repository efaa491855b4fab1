"""What the commands share: recipes, the Family interface, a run's folder and requests for speech."""
