"""Reports on a program: `explain`, `plan`, `what_ran` and `compare`, as data, as text and as a web page."""
