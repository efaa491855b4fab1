"""Checking, packing and making corpora."""
