"""Reading price files as vendors and spreadsheets write them.

`reader` runs the steps. `files` opens each file as a `table`: text by way of `layout` and `delimited`, and JSON by way
of `nested`. `columns` finds what each column means, with `inference` where names do not say. `rows` and `times` convert
the cells, `checks` judges the rows, and `joining` makes one series of them, with `resampling` for other sizes of bar.
`pipe` does the same for a stream, line by line, and `survey` describes the result.
"""
