"""The server that forks the ranks imports this last. It does once what each rank would do for itself."""

import gc

from lockstep.frontend.text.identification import likeliest_language

likeliest_language("This loads the model that identifies languages.")
gc.collect()
gc.freeze()  # A collection in a rank would otherwise visit, and so copy, all the server's objects.
