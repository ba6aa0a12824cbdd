"""The layers of SSD (weiliu89/caffe, branch ssd), and the files that they read and write."""
