"""The readers of corpus formats. `recognition.FORMATS` lists them."""
