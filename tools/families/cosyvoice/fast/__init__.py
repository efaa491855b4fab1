"""Training forwards for the llm and the flow of versions 2 and 3 that do the same arithmetic with less.

They run the checkout's own modules, so keys, weights and inference stay as they are.
"""
