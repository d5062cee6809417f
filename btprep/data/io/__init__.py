"""Reads price files as vendors and spreadsheets write them.

`files` opens each file as a `table` of cells: text by way of `layout` and `delimited`, and JSON by way of `nested`.
`sniff` makes every guess, with `columns`, `inference` and `keys`, and gives a frozen `format`. `parse` converts the
cells as that says, `validate` judges the rows, and `joining` makes one series of them. `reader` runs these steps for
files, and `pipe` for a stream.
"""
