"""One folder for each kind of model. Only `core/table.py` names them."""
