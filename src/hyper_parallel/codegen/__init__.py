"""A plan, written out as a modeling file that shows its communication and can be trained with.

A *design* is all that shapes the code: the plan, and the *edits* that it asks of the model's classes. A *bundle* is
the folder with the result. Training makes the design anew, and imports a bundle only if it was made for that one.
"""
