"""A small stand-in for a CosyVoice checkout: the names and the contracts that Lockstep relies on."""
