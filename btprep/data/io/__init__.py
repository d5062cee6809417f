"""Reading price files as vendors and spreadsheets write them.

`reader` runs the steps. `files` opens each file as a `table`, by way of `layout` and `delimited` if it is text.
`columns` finds what each column means, `rows` and `times` convert the cells, `checks` judges the rows, and `joining`
makes one series of them. `pipe` does the same for a stream, line by line.
"""
