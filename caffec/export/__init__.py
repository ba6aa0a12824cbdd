"""What caffec makes of a net besides running it: ONNX and Caffe files, reports and pictures."""
