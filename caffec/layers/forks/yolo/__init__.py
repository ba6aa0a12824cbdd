"""The layers of MobileNet-YOLO for YOLOv2 and YOLOv3."""
