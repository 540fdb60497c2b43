"""Jobs that put one prompt to each row of a table. Start with `table_job.py`.

`table.py` reads the rows, from the files of `delimited.py`, `json_lines.py` or `parquet.py`, and
`template.py` fills the prompt with their cells. `forms.py` writes them again with their results, as
`json_form.py` or `parquet_form.py` says. `schema.py` finds the types for the latter.
"""
