"""The report's figures.

`charts.py` selects the data of each figure, and `layout.py` arranges it into the types of `specs.py`.
`render.py` draws those with Matplotlib. `curves.py` draws chosen experiments on a caller's axes.
"""
