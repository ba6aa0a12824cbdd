"""`caffec.dnn` and the fork layers, against OpenCV 4."""
