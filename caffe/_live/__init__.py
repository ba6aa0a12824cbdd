"""What makes a compiled net look like Caffe's, in which every blob is an array that is always up to date.

A pass gives out only the blobs that the script is watching. Any other blob is deferred: it is computed when it is first
read, by replaying the pass on the inputs and the weights that it had.
"""
