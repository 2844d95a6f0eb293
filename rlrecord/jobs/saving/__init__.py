"""`Dataset.save`: a selection as a new dataset, with or without a transform.

The rows reach `compact`'s planning through views, which hold only what is selected. A transform runs before that, and
the values that it changed wait in the draft until the views read them. All other values are copied as they are stored.
"""
