"""How ranks find each other, share a model, and notice faults and signals."""
