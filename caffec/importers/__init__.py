"""Other formats, read as Caffe nets."""
