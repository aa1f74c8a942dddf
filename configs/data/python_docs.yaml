# The documentation that ships inside Python, as bytes, unless data.train names something else.
train: null
