"""The report: from what runs hold to a page, its figures and its tables. Nothing here reads or writes a run."""
