import logging

logging.basicConfig(level=logging.DEBUG)  # The real one does this to whoever imports it.
