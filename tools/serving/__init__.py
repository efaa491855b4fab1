"""This package is `lockstep serve`: a voice behind OpenAI's speech API."""
